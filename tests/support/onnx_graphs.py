"""Small ONNX models written as text, with a feature description and raw rows for them."""

import numpy as np
import onnx
import onnx.parser

TABLE_SIZE = 20
_CATEGORY = {"vocabulary": {f"v{row}": row for row in range(1, TABLE_SIZE)}, "unknown_row": 0}
FEATURES = {
    "user": {"type": "categorical", **_CATEGORY, "context": True},
    "ad": {"type": "categorical", **_CATEGORY},
    "tags": {"type": "list", **_CATEGORY, "max_length": 3, "padding_row": 0},
    "price": {"type": "numeric"},
    "age": {"type": "numeric", "context": True},
}


def make_rows(row_count, seed=0):
    rng = np.random.default_rng(seed)

    def draw_categories(count):
        return [f"v{row}" for row in rng.integers(1, TABLE_SIZE + 2, count)]

    return [
        dict(zip(("user", "ad"), draw_categories(2), strict=True))
        | {"tags": draw_categories(rng.integers(4)), "price": rng.normal(), "age": rng.normal()}
        for _ in range(row_count)
    ]


def make_weights(**shapes):
    rng = np.random.default_rng(0)
    return {
        name: (rng.normal(size=shape) / np.sqrt(max(shape))).astype(np.float32)
        for name, shape in shapes.items()
    }


def parse_model(signature, body, weights, opset=20):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "custom" : 1]>'
    model = onnx.parser.parse_model(f"{header} model {signature} {{ {body} }}")
    if "custom." not in body:
        del model.opset_import[1]
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model
