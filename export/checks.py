"""The checks that a graph must pass before it is published. Each starts from raw rows."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ctrserve.common.errors import UserError, get_first_line
from ctrserve.features.base_scorer import compute_probabilities
from ctrserve.features.encoder import Encoder
from ctrserve.features.layout import Tensors
from ctrserve.features.parsed_values import ParsedValues
from ctrserve.features.schema import Schema

Rows = list[dict[str, Any]]
LogitFunction = Callable[[Tensors], NDArray[np.float32]]

SCORE_TOLERANCE, LOGIT_TOLERANCE = 1e-5, 1e-4
_FULL_BATCH_ROWS = 256
_MAX_SINGLE_ROW_RUNS = 32  # per test case
_MAX_VALIDATION_ROWS = 32_768
_ROWS_PER_CONTEXT = 5  # in the test case of merged requests
_UNKNOWN_CATEGORY = "\N{REPLACEMENT CHARACTER}unseen"
_LOGIT_OPERATORS = ("Gemm", "MatMul", "Log")  # their output is a logit even if a sigmoid feeds them
_PROBABILITY_OPERATORS = ("Exp", "Sigmoid", "Softmax")  # Exp, as in 1 / (1 + exp(-z))
_ORIGINAL = "the original model"


class CheckError(UserError):
    """The graph does not reproduce the model's scores."""


def build_edge_case_rows(schema: Schema, row: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return variants of `row` that a sample rarely contains, keyed by their description."""
    columns = schema.get_columns()
    list_columns = [
        column for column in columns if column.value_type == "list" and not column.is_vector
    ]
    unknown_values = {
        c.name: _UNKNOWN_CATEGORY for c in columns if c.value_type != "numeric" and not c.is_vector
    }
    long_lists = {
        column.name: [index % 1000 for index in range(column.max_length + 2)]
        for column in list_columns
    }
    return {
        "a row with every value missing": {column.name: None for column in columns},
        "a row of unknown values": row | unknown_values,
        "a row of empty lists": row | {column.name: [] for column in list_columns},
        "a row of long lists": row | long_lists,
    }


def _generate_test_cases(schema: Schema, sample: Rows) -> Iterator[tuple[str, Rows]]:
    edge_cases = build_edge_case_rows(schema, sample[0])
    full_batch = (sample * _FULL_BATCH_ROWS)[: max(_FULL_BATCH_ROWS, len(sample))]
    yield "one row", full_batch[:1]
    yield "two rows", full_batch[:2]
    yield "a full batch", full_batch
    yield from ((case_name, [row]) for case_name, row in edge_cases.items())
    yield "a batch of edge cases", [*edge_cases.values(), sample[0]]
    context_columns = [name for f in schema.features if f.context for name in f.columns]
    contexts = [{name: row.get(name) for name in context_columns} for row in full_batch]
    merged_rows = [
        row | contexts[index // _ROWS_PER_CONTEXT]
        for index, row in enumerate(full_batch[:_FULL_BATCH_ROWS])
    ]
    yield "merged requests with different contexts", merged_rows


def check_output_is_logit(
    model: ir.Model, run_module: LogitFunction, encoder: Encoder, sample: Rows
) -> None:
    """Reject a module that returns probabilities, because the service applies the sigmoid."""
    outputs = _compute_logits(run_module, encoder.encode_features(sample), _ORIGINAL, "the sample")
    is_in_range = outputs.min() >= 0 and outputs.max() <= 1
    if is_in_range and (op_type := find_probability_source(model.graph.outputs[0])):
        raise CheckError(
            f"the module returns a probability, from a {op_type}; it must return the logit"
        )


def find_probability_source(output: ir.Value) -> str | None:
    """Return the operator that normalizes `output`, if no later operator makes a logit of it."""
    visited, stack = set(), [output.producer()]
    while stack:
        if (node := stack.pop()) is None or node in visited:
            continue
        visited.add(node)
        if node.op_type in _PROBABILITY_OPERATORS:
            return node.op_type
        if node.op_type not in _LOGIT_OPERATORS:
            stack += node.predecessors()
    return None


def check_parity(
    encoder: Encoder,
    sample: Rows,
    validation_values: ParsedValues | None,
    run_graph: LogitFunction,
    run_module: LogitFunction,
) -> dict[str, float]:
    """Compare the graph with the original model, and return the maximum errors."""
    cases = {
        case_name: encoder.encode_features(rows)
        for case_name, rows in _generate_test_cases(encoder.schema, sample)
    }
    if validation_values is not None and len(validation_values):
        validation_values = validation_values[:_MAX_VALIDATION_ROWS]
        cases["the validation rows"] = encoder.resolve_values(validation_values)
    row_count, max_score_error, max_logit_error = 0, 0.0, 0.0
    for case_name, tensors in cases.items():
        expected = _compute_logits(run_module, tensors, _ORIGINAL, case_name)
        actual = _compute_logits(run_graph, tensors, "the graph", case_name)
        score_errors = np.abs(compute_probabilities(actual) - compute_probabilities(expected))
        score_error = float(score_errors.max())
        logit_error = float((np.abs(actual - expected) / np.maximum(1, np.abs(expected))).max())
        if score_error > SCORE_TOLERANCE or logit_error > LOGIT_TOLERANCE:
            raise CheckError(
                f"on {case_name} the graph differs from {_ORIGINAL} by {score_error:.2g} in score and"
                f" {logit_error:.2g} in logit (the tolerances are {SCORE_TOLERANCE:g} and"
                f" {LOGIT_TOLERANCE:g}); nothing was published"
            )
        row_count += len(actual)
        max_score_error = max(max_score_error, score_error)
        max_logit_error = max(max_logit_error, logit_error)
    return {
        "rows": row_count,
        "score_difference": max_score_error,
        "logit_difference": max_logit_error,
    }


def check_batch_independence(
    encoder: Encoder, sample: Rows, run_graph: LogitFunction
) -> dict[str, float]:
    """Score rows individually and in a batch, and return the maximum difference."""

    def score_rows(rows: Rows, case_name: str) -> NDArray[np.floating]:
        tensors = encoder.encode_features(rows)
        return compute_probabilities(_compute_logits(run_graph, tensors, "the graph", case_name))

    max_difference = 0.0
    for case_name, rows in _generate_test_cases(encoder.schema, sample):
        batch_scores = score_rows(rows, case_name)
        for row, batch_score in zip(rows[:_MAX_SINGLE_ROW_RUNS], batch_scores, strict=False):
            difference = abs(float(score_rows([row], "one row")[0] - batch_score))
            max_difference = max(max_difference, difference)
    if max_difference > SCORE_TOLERANCE:
        raise CheckError(
            f"a row's score depends on the other rows in its batch, by up to {max_difference:.2g}"
            f" (the tolerance is {SCORE_TOLERANCE:g}); nothing was published"
        )
    return {"score_difference": max_difference}


def _compute_logits(
    run_model: LogitFunction, tensors: Tensors, model_name: str, case_name: str
) -> NDArray[np.float32]:
    """Raise `CheckError` unless `run_model` returns one finite logit per row."""
    try:
        logits = run_model(tensors)
    except Exception as error:
        raise CheckError(
            f"{model_name} fails on {case_name}: {get_first_line(error)}; nothing was published"
        ) from error
    if logits.shape != (len(tensors.ids),) or not np.isfinite(logits).all():
        raise CheckError(
            f"on {case_name}, {model_name} does not return one finite logit per row;"
            " nothing was published"
        )
    return logits
