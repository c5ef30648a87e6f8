"""Constants added to an ONNX graph."""

import onnx_ir as ir

from ctrserve.export.graph_editor import GraphEditor, get_constant


def test_add_constant_avoids_names_in_use_after_removal():
    graph = ir.Graph([], [], nodes=[])
    removed, _ = (GraphEditor(graph).add_constant(value) for value in (1, 2))
    del graph.initializers[removed.name]
    GraphEditor(graph).add_constant(3)
    assert [get_constant(value).item() for value in graph.initializers.values()] == [2, 3]
