"""Which values of a graph are float16, and the casts and constant scales that this takes.

A value is stored as its true value times a scale, which is a power of two and so rounds nothing.
Every float16 value has the same scale. A scale is changed by multiplying the constants upstream of
the value where possible, since that adds no node.
"""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import onnx_ir as ir

from ctrserve.export.graph_editor import get_constant
from ctrserve.export.precision.embeddings import is_fp16_table
from ctrserve.export.precision.fp16_ranges import ValueRange

_MAX_SCALED_PEAK = 2.0**13  # an eighth of the float16 maximum
_MIN_SCALED_TYPICAL = 2.0**-16  # a subnormal float16 of this size still has 9 significant bits
_CLIP_MULTIPLE = 2  # of the peak

_MATMUL_OPERATORS = ("Gemm", "MatMul")
# Operators for which f(s x) = s f(x) for s > 0. Their other inputs are indices, axes or shapes.
_UNARY_OPERATORS = ("Gather", "LeakyRelu", "Relu", "Reshape", "Slice", "Squeeze", "Transpose")
_REDUCTION_OPERATORS = ("ReduceMax", "ReduceMean", "ReduceSum")

Slot = tuple[ir.Node, int]
"""A node and the index of one of its inputs."""


class Conversion(NamedTuple):
    """Cast `value` to float32 if it is not, multiply it, clip it, and cast it if `to_fp16`."""

    value: ir.Value
    from_fp16: bool
    factor: float
    clip_limit: float | None
    to_fp16: bool

    def count_nodes(self) -> int:
        return self.from_fp16 + (self.factor != 1) + (self.clip_limit is not None) + self.to_fp16


def _get_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def _get_data_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs that are scaled like the output, or none if the operator is not linear."""
    if node.op_type in _UNARY_OPERATORS + _REDUCTION_OPERATORS:
        return _get_inputs(node)[:1]
    return _get_inputs(node) if node.op_type in ("Add", "Concat", "Sub") else []


def find_fp16_nodes(graph: ir.Graph, matmul_nodes: Collection[ir.Node]) -> set[ir.Node]:
    """Return the matmuls, and the nodes that only move or rectify values on their way to one."""
    candidates = set(matmul_nodes)
    for node in graph:
        if node.op_type in (*_UNARY_OPERATORS, "Concat"):
            inputs = _get_data_inputs(node)
            cast_count = sum(
                not is_fp16_table(x) and x.producer() not in candidates for x in inputs
            )
            if cast_count < min(2, len(inputs)):
                candidates.add(node)
    nodes = set(matmul_nodes)
    for node in reversed(graph):
        if node in nodes:
            inputs = _get_data_inputs(node) or _get_inputs(node)
            nodes.update(n for n in map(ir.Value.producer, inputs) if n in candidates and n)
    # A table is stored once, and so has the same scale for all of its readers.
    tables = {x for node in nodes if (x := node.inputs[0]) is not None and is_fp16_table(x)}
    return nodes.union(*(table.consumers() for table in tables))


def list_fp16_values(nodes: Collection[ir.Node]) -> set[ir.Value]:
    values = {x for n in nodes for x in (*(_get_data_inputs(n) or _get_inputs(n)), n.outputs[0])}
    return {value for value in values if value.const_value is None}


class Fp16Plan:
    """The edits that put `matmul_nodes` in float16. It does not modify the graph."""

    def __init__(
        self,
        graph: ir.Graph,
        matmul_nodes: Collection[ir.Node],
        ranges: Mapping[ir.Value, ValueRange],
    ) -> None:
        self.fp16_nodes = find_fp16_nodes(graph, matmul_nodes)
        self.constant_factors: dict[Slot, float] = {}
        self.conversions: dict[Slot | None, Conversion] = {}  # None is the graph's output
        self._ranges, self._scales = ranges, dict[ir.Value, float]()
        value_ranges = [ranges[value] for value in list_fp16_values(self.fp16_nodes)]
        peak = max([_MAX_SCALED_PEAK, *(value_range.peak for value_range in value_ranges)])
        self._fp16_scale = 2.0 ** math.floor(math.log2(_MAX_SCALED_PEAK / min(peak, 2.0**100)))
        self.is_in_range = all(
            r.typical * self._fp16_scale >= _MIN_SCALED_TYPICAL for r in value_ranges
        )
        for node in graph:
            self._scales[node.outputs[0]] = self._plan_node(node)
        self._convert_value(None, graph.outputs[0], 1.0)
        table_cast_count = sum(
            node not in self.fp16_nodes and is_fp16_table(node.inputs[0])
            for node in graph
            if node.op_type == "Gather"
        )
        conversions = set(self.conversions.values())
        self.added_node_count = table_cast_count + sum(map(Conversion.count_nodes, conversions))

    def _plan_node(self, node: ir.Node) -> float:
        """Plan the conversions of the node's inputs, and return its output's scale."""
        is_fp16, data_inputs = node in self.fp16_nodes, _get_data_inputs(node)
        scales = {i: self._get_scale(x) for i, x in enumerate(node.inputs) if x is not None}
        output_scale = 1.0
        if is_fp16:
            output_scale = self._fp16_scale
            scales = dict.fromkeys(range(len(data_inputs) or len(scales)), output_scale)
            if not data_inputs:
                scales[1] = 1.0  # the weights
        elif node.op_type in (*_MATMUL_OPERATORS, "Mul"):
            output_scale = scales[0] * scales[1]
            for index in (0, 1):
                if get_constant(node.inputs[index]) is not None:
                    scales[index], output_scale = 1 / output_scale, 1.0
                    break
            scales |= {2: output_scale} if 2 in scales else {}
        elif data_inputs:
            fixed_inputs = [x for x in data_inputs if self._find_constant_slots(None, x) is None]
            output_scale = self._get_scale((fixed_inputs or data_inputs)[0])
            scales = dict.fromkeys(range(len(data_inputs)), output_scale)
        else:
            scales = dict.fromkeys(scales, 1.0)
        for index, scale in scales.items():
            value = node.inputs[index]
            assert value is not None
            self._convert_value((node, index), value, scale)
        return output_scale

    def _get_scale(self, value: ir.Value) -> float:
        return self._scales.get(value, 1.0)

    def _convert_value(self, slot: Slot | None, value: ir.Value, scale: float) -> None:
        from_fp16 = value.producer() in self.fp16_nodes
        to_fp16 = slot is not None and slot[0] in self.fp16_nodes
        factor = scale / self._get_scale(value)
        if (factor != 1 or value.const_value is not None) and (
            constant_slots := self._find_constant_slots(slot, value)
        ):
            for constant_slot in constant_slots:
                previous_factor = self.constant_factors.get(constant_slot, 1.0)
                self.constant_factors[constant_slot] = previous_factor * factor
            factor = 1.0
        if value.const_value is None and (from_fp16 != to_fp16 or factor != 1):
            is_clipped = to_fp16 and self._ranges[value].is_unbounded
            clip_limit = _CLIP_MULTIPLE * self._ranges[value].peak * scale if is_clipped else None
            self.conversions[slot] = Conversion(value, from_fp16, factor, clip_limit, to_fp16)

    def _find_constant_slots(self, slot: Slot | None, value: ir.Value) -> list[Slot] | None:
        """Return the constants that multiply `value` and nothing else, or None if there are none."""
        node = value.producer()
        if value.const_value is not None:
            is_shared_table = is_fp16_table(value) and slot and slot[0] not in self.fp16_nodes
            return None if is_shared_table else [slot] if slot else []
        if node is None or node in self.fp16_nodes or len(value.uses()) > 1:
            return None
        is_product = node.op_type in (*_MATMUL_OPERATORS, "Mul")
        inputs = _get_inputs(node) if is_product else _get_data_inputs(node)
        terms = [self._find_constant_slots((node, index), x) for index, x in enumerate(inputs)]
        if is_product:  # either factor is sufficient, and a Gemm's addend is another term
            terms[:2] = [terms[1] or terms[0]]
        return [slot for term in terms for slot in term or ()] if terms and all(terms) else None
