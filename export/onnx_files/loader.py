"""Load an untrusted ONNX file into memory, in the opset of a bundle."""

from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import version_converter

from ctrserve.common.errors import UserError, format_value, get_first_line
from ctrserve.export.tracing import OPSET_VERSION

# The domains that ONNX Runtime implements. Any other needs a library of custom operators.
_BUILT_IN_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")


def load_onnx_file(path: Path) -> ir.Model:
    try:
        model = ir.load(path, format="protobuf")
        passes.InlinePass()(model)
        # With a base directory, the library rejects absolute paths, `..` and links that leave it.
        ir.external_data.set_base_dir(model.graph, path.absolute().parent)
        ir.external_data.load_to_model(model)
    except OSError as error:
        raise UserError(f"cannot read {error.filename or path}: {error.strerror}") from error
    except Exception as error:
        raise UserError(f"cannot load {path} as ONNX: {get_first_line(error)}") from error
    if "" not in model.opset_imports or not model.graph.outputs:
        raise UserError(f"cannot load {path} as ONNX: it has no graph")
    for node in model.graph.all_nodes():
        if node.domain not in _BUILT_IN_DOMAINS:
            raise UserError(
                f"{path} uses the custom operator {format_value(f'{node.domain}.{node.op_type}')},"
                " and no operator library is loaded; export the model with standard operators"
            )
    passes.RemoveInitializersFromInputsPass()(model)
    _convert_opset(model, path)
    # Declared shapes may hold the batch size of the export. They are measured again.
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = None
    model.metadata_props.clear()
    model.doc_string = None
    return model


def _convert_opset(model: ir.Model, path: Path) -> None:
    """Convert to `OPSET_VERSION`. A newer graph keeps its opset if it has no older equivalent."""
    model.ir_version = max(model.ir_version, 4)  # before that, each initializer is also an input
    try:
        version_converter.convert_version(model, OPSET_VERSION, fallback=True)
    except Exception as error:
        raise UserError(f"cannot convert the opset of {path}: {get_first_line(error)}") from error
    if (version := model.opset_imports[""]) < OPSET_VERSION:
        raise UserError(
            f"{path} has opset {version} and cannot be converted to {OPSET_VERSION};"
            " export the model with a newer opset"
        )
