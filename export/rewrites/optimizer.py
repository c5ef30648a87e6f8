"""The order of the rewrites."""

import onnx_ir as ir

from ctrserve.export.graph_evaluation import annotate_shapes
from ctrserve.export.rewrites.affine_folding import fold_scales_and_shifts
from ctrserve.export.rewrites.context import share_context
from ctrserve.export.rewrites.embedding_bags import replace_embedding_bags
from ctrserve.export.rewrites.experts import fuse_experts
from ctrserve.export.rewrites.flattening import flatten_graph
from ctrserve.export.rewrites.heads import transpose_heads
from ctrserve.export.rewrites.lookups import merge_lookups
from ctrserve.export.rewrites.siblings import fuse_siblings
from ctrserve.export.tracing import fold_constants, simplify_graph
from ctrserve.features.layout import Layout, Tensors


def normalize_graph(model: ir.Model, layout: Layout, sample: Tensors) -> None:
    """Bring a graph of `ids` and `numbers` into the matrix form, with its weights as they are."""
    replace_embedding_bags(model, layout, sample)
    annotate_shapes(model, sample)
    fold_constants(model)  # with the shapes, this also resolves the branches that depend on them
    simplify_graph(model)
    annotate_shapes(model, sample)
    flatten_graph(model.graph)


def optimize_graph(model: ir.Model, layout: Layout) -> None:
    """Fuse the operations of a graph that `normalize_graph` has rewritten."""
    graph = model.graph
    merge_lookups(graph, layout)
    fold_scales_and_shifts(graph)
    fuse_experts(graph)
    fuse_siblings(graph)
    share_context(graph, layout)
    transpose_heads(graph)
    simplify_graph(model)
