"""Read and edit the nodes and constants of an ONNX graph."""

from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir


def get_constant(value: ir.Value | None) -> Any:
    """Return the array of `value`, or None if it is not a constant."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def get_attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def list_nested_nodes(node: ir.Node) -> list[ir.Node]:
    """Return `node` and the nodes of its subgraphs, such as a Loop's body."""
    graphs = [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]
    return [node, *(inner_node for graph in graphs for inner_node in graph.all_nodes())]


def list_operands(node: ir.Node) -> list[ir.Value]:
    """Return the values that `node` reads, including those that its subgraphs read."""
    return [x for reader in list_nested_nodes(node) for x in reader.inputs if x is not None]


def drop_stale_uses(graph: ir.Graph) -> None:
    """Detach the nodes of removed subgraphs, which library passes leave as readers of their inputs."""
    nodes = set(graph.all_nodes())
    for value in [*graph.initializers.values(), *(y for node in graph for y in node.outputs)]:
        for reader, index in value.uses():
            if reader not in nodes:
                reader.replace_input_with(index, None)


def remove_if_unused(node: ir.Node) -> None:
    """Remove `node` if nothing reads its outputs, and then likewise the nodes that it read."""
    stack = [node]
    while stack:
        node = stack.pop()
        if node.graph is None or any(y.uses() or y.is_graph_output() for y in node.outputs):
            continue
        producers = map(ir.Value.producer, list_operands(node))
        stack += [p for p in producers if p is not None and p.graph is node.graph]
        for reader in list_nested_nodes(node):
            for index in range(len(reader.inputs)):
                reader.replace_input_with(index, None)
        node.graph.remove(node)


class GraphEditor:
    """Appends nodes to a graph. `simplify_graph` then sorts them and removes the replaced nodes."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph

    def add_constant(self, array: Any, dtype: Any = np.float32) -> ir.Value:
        # `simplify_graph` removes initializers, so their count alone may repeat an earlier name.
        names = (f"constant_{index}" for index in count(len(self._graph.initializers)))
        name = next(name for name in names if name not in self._graph.initializers)
        tensor = ir.tensor(np.asarray(array, dtype, order="C"), name=name)
        value = ir.val(name, const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def add_node(
        self, op_type: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any
    ) -> ir.Value:
        node = ir.node(op_type, inputs, attributes, domain=domain)
        self._graph.append(node)
        if domain:
            self._graph.opset_imports[domain] = 1
        return node.outputs[0]

    def replace_value(self, old: ir.Value, new: ir.Value) -> None:
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        new.name, old.name = old.name, f"{old.name}_replaced"
        new.type, new.shape = old.type, old.shape
