"""Trace a PyTorch module to an ONNX graph, and save it."""

import logging
import warnings
from pathlib import Path

import msgspec
import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import optimizer
from torch import nn
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ctrserve.common.errors import UserError, get_first_line
from ctrserve.export.cuda_rewrites import apply_cuda_rewrites
from ctrserve.export.flops import build_example_inputs
from ctrserve.export.graph_editor import drop_stale_uses, get_constant
from ctrserve.features.layout import Layout
from ctrserve.runtime.session import MAX_ROW_ELEMENTS_KEY
from ctrserve.runtime.store.bundle import GRAPH_FILE, WEIGHTS_FILE
from ctrserve.runtime.table_prefetch import TABLE_EXTENTS_KEY, TableExtent

# Pinned, so that a newer exporter does not write a graph that a deployed runtime cannot read.
OPSET_VERSION, _IR_VERSION = 20, 10
_EXAMPLE_ROW_COUNT = 7  # the tracer specializes dimensions of size 0 and 1
_MAX_INLINE_BYTES = 1024  # ONNX Runtime cannot read a Split's sizes from external data
_MAX_FOLDED_ELEMENTS = 2**24  # constant folding may transpose weights, but not embedding tables
_MIN_PREFETCHED_TABLE_BYTES = 2**20  # the frequent rows of a smaller table stay in the CPU cache
_SELECTION_OPERATORS = ("Gather", "Slice", "Transpose")  # they output elements of their first input

# Their warnings are about optimizations that they skip, which a user cannot act on.
for _logger_name in ("onnx_ir", "onnxscript", "torch.onnx"):
    logging.getLogger(_logger_name).setLevel(logging.ERROR)


def trace_module(module: nn.Module, layout: Layout, *, grouped: bool = False) -> ir.Model:
    """Return the finished graph of a module that needs no rewrites."""
    model = convert_module(module, layout, grouped=grouped)
    fold_constants(model)
    apply_cuda_rewrites(model.graph)
    simplify_graph(model)
    return model


def convert_module(module: nn.Module, layout: Layout, *, grouped: bool = False) -> ir.Model:
    inputs = build_example_inputs(layout, _EXAMPLE_ROW_COUNT, grouped=grouped)
    row_dim, group_dim = torch.export.Dim("rows"), torch.export.Dim("groups")
    shapes = tuple({0: group_dim if name == "first_rows" else row_dim} for name in inputs)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            exported = torch.export.export(
                _VarargsWrapper(module).eval(), tuple(inputs.values()), dynamic_shapes=(shapes,)
            )
            # The exporter's optimizer removes small constants, such as a mean's `+ 1e-12`.
            program = torch.onnx.export(
                exported,
                input_names=list(inputs),
                output_names=["logit"],
                opset_version=OPSET_VERSION,
                optimize=False,
                verbose=False,
            )
    except Exception as error:
        cause = get_first_line(error.__cause__ or error)
        raise UserError(f"the model cannot be traced with a dynamic batch size: {cause}") from error
    assert program is not None
    model: ir.Model = program.model
    model.metadata_props[MAX_ROW_ELEMENTS_KEY] = str(_count_max_row_elements(exported))
    return model


def fold_constants(model: ir.Model) -> None:
    optimizer.fold_constants(
        model,
        onnx_shape_inference=True,
        input_size_limit=_MAX_FOLDED_ELEMENTS,
        output_size_limit=_MAX_FOLDED_ELEMENTS,
    )
    drop_stale_uses(model.graph)


def _count_max_row_elements(exported: torch.export.ExportedProgram) -> int:
    """Return the per-row element count of the largest intermediate tensor."""
    values = [node.meta.get("val") for node in exported.graph.nodes]
    sizes = [value.numel() for value in values if isinstance(value, torch.Tensor)]
    # A data-dependent size, such as that of `x[x > 0]`, is unknown at export.
    known_sizes = [s for s in sizes if isinstance(s, torch.SymInt) and not free_unbacked_symbols(s)]
    return max(int(size) // _EXAMPLE_ROW_COUNT for size in known_sizes)


class _VarargsWrapper(nn.Module):
    """Gives any module the `*inputs` signature that `dynamic_shapes` is written for."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        logit: torch.Tensor = self.module(*inputs)
        return logit


def simplify_graph(model: ir.Model) -> None:
    """Remove unused and duplicate values, and the source paths that the exporter records."""
    model.graph.sort()
    _replace_vector_reshapes(model.graph)
    ir.passes.Sequential(
        passes.IdentityEliminationPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.RemoveUnusedNodesPass(),
        passes.ClearMetadataAndDocStringPass(),
        passes.NameFixPass(),
    )(model)
    graph = model.graph
    drop_stale_uses(graph)
    for value in [*graph.inputs, *graph.outputs, *graph.initializers.values()]:
        value.metadata_props.clear()
    for unused_input in [value for value in graph.inputs if not value.uses()]:
        graph.inputs.remove(unused_input)


def _replace_vector_reshapes(graph: ir.Graph) -> None:
    """Before: `Reshape(input vector, [-1])`, which `index_select` exports. After: `Identity`.

    Only a graph input's rank is certain: after a bare `squeeze()`, it depends on the row count.
    """
    for vector in [x for x in graph.inputs if x.shape is not None and x.shape.rank() == 1]:
        for node in vector.consumers():
            if node.op_type == "Reshape" and np.array_equal(get_constant(node.inputs[1]), [-1]):
                node.op_type = "Identity"
                node.resize_inputs(1)
                node.attributes.clear()


def _holds_ids(value: ir.Value | None) -> bool:
    """Return whether every element of `value` is an element of the graph input `ids`."""
    if value is None or (node := value.producer()) is None:
        return value is not None and value.name == "ids"
    return node.op_type in _SELECTION_OPERATORS and _holds_ids(node.inputs[0])


def _find_table_extents(graph: ir.Graph) -> list[TableExtent]:
    """Return the extents of the large external tensors whose rows are gathered by `ids`."""
    extents = []
    for value in graph.initializers.values():
        tensor = value.const_value
        if (
            isinstance(tensor, ir.ExternalTensor)
            and tensor.nbytes >= _MIN_PREFETCHED_TABLE_BYTES
            and any(n.op_type == "Gather" and _holds_ids(n.inputs[1]) for n in value.consumers())
        ):
            row_count = tensor.shape.numpy()[0]
            extents.append(TableExtent(tensor.offset or 0, row_count, tensor.nbytes // row_count))
    return extents


def save_graph(model: ir.Model, directory: Path) -> None:
    model.ir_version = _IR_VERSION
    (directory / WEIGHTS_FILE).unlink(missing_ok=True)
    # Alignment keeps a row of a memory-mapped table in one cache line instead of two.
    saved_model = ir.external_data.unload_from_model(
        model.clone(),
        directory,
        WEIGHTS_FILE,
        alignment=4096,
        align_threshold=0,
        size_threshold_bytes=_MAX_INLINE_BYTES,
    )
    (directory / WEIGHTS_FILE).touch()
    extents = _find_table_extents(saved_model.graph)
    saved_model.metadata_props[TABLE_EXTENTS_KEY] = msgspec.json.encode(extents).decode()
    ir.save(saved_model, directory / GRAPH_FILE)
