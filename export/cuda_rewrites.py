"""Value-preserving rewrites that let a graph run entirely on CUDA and be captured there."""

import numpy as np
import onnx_ir as ir

from ctrserve.export.graph_editor import GraphEditor, get_attributes
from ctrserve.export.index_guards import add_index_guards

_MAX_CONCAT_INPUTS = 32  # a Concat with more inputs cannot be captured


def apply_cuda_rewrites(graph: ir.Graph) -> None:
    add_index_guards(graph)
    editor = GraphEditor(graph)
    for node in list(graph):
        if node.op_type == "Reshape":
            _make_shape_constant(editor, node)
        elif node.op_type == "Concat":
            _split_concat(graph, node)
        elif node.op_type == "Celu" and node.attributes.get_float("alpha", 1.0) == 1:
            node.op_type = "Elu"  # equivalent, and has a CUDA kernel


def _make_shape_constant(editor: GraphEditor, node: ir.Node) -> None:
    """Before: `Reshape(x, [rows * 4, 8])`, a shape that the CPU computes. After: `[-1, 8]`."""
    sizes = [size if isinstance(size, int) else -1 for size in node.outputs[0].shape or ()]
    if sizes.count(-1) == 1 and 0 not in sizes:
        node.replace_input_with(1, editor.add_constant(sizes, np.int64))


def _split_concat(graph: ir.Graph, node: ir.Node) -> None:
    """Before: `Concat(x1, ..., x40)`. After: `Concat(x1, ..., x31, Concat(x32, ..., x40))`."""
    last_index = _MAX_CONCAT_INPUTS - 1
    if len(node.inputs) > _MAX_CONCAT_INPUTS:
        inner_concat = ir.node("Concat", node.inputs[last_index:], get_attributes(node))
        graph.insert_before(node, inner_concat)
        node.resize_inputs(_MAX_CONCAT_INPUTS)
        node.replace_input_with(last_index, inner_concat.outputs[0])
        _split_concat(graph, inner_concat)
