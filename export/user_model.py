"""The path that a user's module and ONNX file share, from the traced graph to the bundle."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from ctrserve.common.errors import UserError, get_first_line
from ctrserve.data.files.loader import open_table_for_schema, read_rows
from ctrserve.data.files.source import Data
from ctrserve.export.checks import LogitFunction, Rows, check_parity
from ctrserve.export.cuda_rewrites import apply_cuda_rewrites
from ctrserve.export.graph_evaluation import GraphEvaluator, annotate_shapes
from ctrserve.export.graph_flops import measure_node_costs
from ctrserve.export.pipeline import SourceGraph
from ctrserve.export.rewrites.optimizer import normalize_graph, optimize_graph
from ctrserve.export.tracing import fold_constants, simplify_graph
from ctrserve.export.weight_spectra import compute_graph_diagnostics, record_weight_names
from ctrserve.features.encoder import Encoder
from ctrserve.features.layout import Tensors
from ctrserve.models.parity.reference import convert_raw_rows
from ctrserve.runtime.session import MAX_ROW_ELEMENTS_KEY

USER_MODEL_TYPES = ("module", "onnx")

_MAX_SAMPLE_ROWS = 2048
_logger = logging.getLogger(__name__)


def load_sample_rows(sample: Data | Sequence[Mapping[str, Any]], encoder: Encoder) -> Rows:
    """Return the first rows of a list of raw rows or of a file."""
    if isinstance(sample, Sequence) and not sample:
        raise UserError("sample must be a non-empty list of raw rows, as dicts, or a file's path")
    if not (isinstance(sample, Sequence) and isinstance(sample[0], Mapping)):
        data: Any = sample
        return read_rows(
            open_table_for_schema(data, encoder.schema), encoder.parser, _MAX_SAMPLE_ROWS
        )
    return convert_raw_rows(sample[:_MAX_SAMPLE_ROWS], encoder.parser)


def build_logit_function(model: ir.Model) -> LogitFunction:
    """Return a function that runs a snapshot of `model`."""
    logit = model.graph.outputs[0]
    evaluator = GraphEvaluator(model, [logit])
    return lambda tensors: evaluator.evaluate_rows(tensors)[logit]


def rewrite_user_graph(
    model: ir.Model, encoder: Encoder, sample: Rows, compute_reference_logits: LogitFunction
) -> SourceGraph:
    """Return a faster equivalent of `model`, a graph from `ids` and `numbers` to `logit`.

    A rewrite changes the rounding, which an ill-conditioned model amplifies past the tolerance. Such
    a model, and any other that the rewrites cannot handle, is published as it was traced.
    """
    tensors, parameter_count = encoder.encode_features(sample), count_parameters(model)
    record_weight_names(model.graph)
    fold_constants(model)
    simplify_graph(model)
    original, diagnostics = model.clone(), None
    try:
        normalize_graph(model, encoder.layout, tensors)
        diagnostics = compute_graph_diagnostics(model, tensors, count_flops(model, tensors))
        optimize_graph(model, encoder.layout)
        check_parity(encoder, sample, None, build_logit_function(model), compute_reference_logits)
    except Exception as error:
        model = original
        # A fault of the model itself is reported by this check.
        check_parity(encoder, sample, None, build_logit_function(model), compute_reference_logits)
        cause = get_first_line(error).removesuffix("; nothing was published")
        _logger.warning("the graph is exported without rewrites, and may be slow: %s", cause)
        annotate_shapes(model, tensors)
    apply_cuda_rewrites(model.graph)
    simplify_graph(model)
    costs = measure_node_costs(model, tensors).values()
    max_row_elements = math.ceil(max(cost.output_elements for cost in costs))
    model.metadata_props[MAX_ROW_ELEMENTS_KEY] = str(max_row_elements)
    return SourceGraph(model, parameter_count, round(sum(c.flops for c in costs)), diagnostics)


def count_flops(model: ir.Model, sample: Tensors) -> int:
    return round(sum(cost.flops for cost in measure_node_costs(model, sample).values()))


def count_parameters(model: ir.Model) -> int:
    tensors = [value.const_value for value in model.graph.initializers.values()]
    return sum(t.size for t in tensors if t is not None and t.dtype.is_floating_point())
