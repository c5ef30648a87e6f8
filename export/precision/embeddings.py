"""Embedding tables in float16, used by both fp16 and int8."""

import numpy as np
import onnx_ir as ir

from ctrserve.export.graph_editor import GraphEditor, get_attributes, get_constant

_MIN_TABLE_ELEMENTS = 2**16


def is_fp16_table(value: ir.Value | None) -> bool:
    """Return whether `value` is a large float32 constant that is only read by Gather."""
    return (
        value is not None
        and value.const_value is not None
        and value.const_value.dtype == ir.DataType.FLOAT
        and value.const_value.size >= _MIN_TABLE_ELEMENTS
        and all(node.op_type == "Gather" and index == 0 for node, index in value.uses())
    )


def convert_tables_to_fp16(editor: GraphEditor, graph: ir.Graph) -> None:
    """Before: `Gather(table)`. After: `Cast(Gather(table in float16))`."""
    for table in list(graph.initializers.values()):
        values, uses = get_constant(table), list(table.uses())
        if (
            uses
            and is_fp16_table(table)
            and max(values.max(), -values.min()) < np.finfo(np.float16).max
        ):
            fp16_table = editor.add_constant(values, np.float16)
            for node, _ in uses:
                rows = editor.add_node("Gather", fp16_table, node.inputs[1], **get_attributes(node))
                fp32_rows = editor.add_node("Cast", rows, to=ir.DataType.FLOAT)
                editor.replace_value(node.outputs[0], fp32_rows)
