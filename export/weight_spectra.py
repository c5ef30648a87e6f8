"""The diagnostics of a user's graph: the singular values of each weight matrix."""

from collections import Counter
from typing import Any

import msgspec
import onnx_ir as ir
import torch

from ctrserve.export.graph_editor import get_constant
from ctrserve.export.graph_evaluation import GraphEvaluator
from ctrserve.export.precision.matmul import find_matmuls
from ctrserve.features.layout import Tensors
from ctrserve.models.diagnostics import build_spectrum
from ctrserve.reporting.diagnostics_schema import Diagnostics

_WEIGHT_NAME_KEY = "weight_name"
_SAMPLE_ROWS = 1024


def record_weight_names(graph: ir.Graph) -> None:
    """Note each product's weight on its output, since constant folding renames a transposed one."""
    for node in graph:
        for value in node.inputs[:2] if node.op_type in ("Einsum", "Gemm", "MatMul") else ():
            while value is not None and (producer := value.producer()) is not None:
                is_view = producer.op_type in ("Gather", "Identity", "Reshape", "Transpose")
                is_fixed = is_view and not _reads_rows(producer)
                value = producer.inputs[0] if is_fixed else None
            if value is not None and value.is_initializer():
                name = (value.name or "").removeprefix("module.module.")
                node.outputs[0].meta[_WEIGHT_NAME_KEY] = name


def _reads_rows(node: ir.Node) -> bool:
    """Return whether `node` looks up a table, as opposed to selecting one expert's weights."""
    return node.op_type == "Gather" and getattr(get_constant(node.inputs[0]), "ndim", 3) < 3


def compute_graph_diagnostics(
    model: ir.Model, sample: Tensors, flops_per_row: int
) -> dict[str, Any]:
    matmuls = [matmul for matmul in find_matmuls(model.graph) if min(matmul.weight.shape) > 1]
    results = [matmul.node.outputs[0] for matmul in matmuls]
    tensors = next(sample.iter_batches(_SAMPLE_ROWS))
    arrays = GraphEvaluator(model, results).evaluate_rows(tensors) if results else {}
    names = [y.meta.get(_WEIGHT_NAME_KEY, "matrix") for y in results]
    spectra, occurrences = [], Counter[str]()
    for number, (matmul, result, name) in enumerate(zip(matmuls, results, names, strict=True), 1):
        outputs = torch.tensor(arrays[result]).flatten(0, -2)
        has_enough_rows = len(outputs) >= min(*matmul.weight.shape, _SAMPLE_ROWS)
        is_usable = has_enough_rows and bool(outputs.isfinite().all())
        weight = torch.tensor(matmul.weight.T).float()
        spectrum = build_spectrum(weight, number, None, outputs if is_usable else None)
        spectrum.name = f"{name}[{occurrences[name]}]" if names.count(name) > 1 else name
        spectrum.height = len(weight)
        occurrences[name] += 1
        spectra.append(spectrum)
    diagnostics = Diagnostics(
        architecture={},
        trained_flops_per_row=flops_per_row,
        parameters_by_part={},
        cross_matrices=spectra,
        pairs=None,
        gates=[],
    )
    fields: dict[str, Any] = msgspec.to_builtins(diagnostics)
    return fields
