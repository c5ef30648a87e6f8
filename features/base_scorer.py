"""The base class of scorers: raw rows to probabilities, for any backend that computes logits."""

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctrserve.common.errors import FeatureError
from ctrserve.features.encoder import Encoder
from ctrserve.features.kernels.intrinsics import jit_kernel
from ctrserve.features.layout import Tensors
from ctrserve.features.parsed_values import ParsedValues
from ctrserve.features.readers.parser import format_location

Scores = NDArray[np.float64]

_CHUNK_ROWS = 4096


class RowScorer(ABC):
    encoder: Encoder

    @abstractmethod
    def compute_logits(self, tensors: Tensors) -> NDArray[np.float32]: ...

    def score(self, rows: Any, context: Mapping[str, Any] | None = None) -> Scores:
        """Return the click probability of each row, in input order.

        `rows` is a list of dicts, a dict of lists or arrays, or a pandas, Polars or Arrow table.
        `context` holds the features that are common to all rows.
        """
        parsed_values = self.encoder.parser.parse_features(rows, context)
        input_field = "rows" if isinstance(rows, list | tuple) else "columns"
        return self.score_parsed_values(parsed_values, input_field, context or ())

    def score_parsed_values(
        self,
        parsed_values: ParsedValues,
        input_field: str = "rows",
        context_names: Container[str] = (),
    ) -> Scores:
        """Return click probabilities. `input_field` and `context_names` only locate errors."""
        scores = np.empty(len(parsed_values))
        for start in range(0, len(parsed_values), _CHUNK_ROWS):
            chunk = slice(start, start + _CHUNK_ROWS)
            logits = self.compute_logits(self.encoder.resolve_values(parsed_values[chunk]))
            if fill_probabilities(logits, scores[chunk]):
                row_index = start + int(np.isnan(scores[chunk]).argmax())
                raise self.make_overflow_error(parsed_values, row_index, input_field, context_names)
        return scores

    def make_overflow_error(
        self,
        parsed_values: ParsedValues,
        row_index: int,
        input_field: str,
        context_names: Container[str],
    ) -> FeatureError:
        """Return an error that names the row's numeric feature of largest scaled magnitude."""
        layout = self.encoder.layout
        numbers = self.encoder.resolve_values(parsed_values[row_index : row_index + 1]).numbers[0]
        if not len(numbers):
            reason = "the model overflows on this row"
            return FeatureError(f"rows[{row_index}]", reason, row=row_index)
        name = (layout.embedded_numbers + layout.scalars)[int(np.abs(numbers).argmax())].column
        reason = "this number is so large that the model overflows"
        if name in context_names:
            return FeatureError(f"context.{name}", reason, column=name)
        location = format_location(input_field, row_index, name)
        return FeatureError(location, reason, column=name, row=row_index)


def compute_probabilities(logits: NDArray[np.float32]) -> Scores:
    scores = np.empty(len(logits))
    fill_probabilities(logits, scores)
    return scores


@jit_kernel
def fill_probabilities(logits: Any, scores: Any) -> int:
    """Write the sigmoid of `logits` to `scores`, and return the count of non-finite logits.

    Their scores are NaN. This uses float64: ONNX Runtime's sigmoid is imprecise for small scores.
    """
    overflow_count = 0
    for i in range(len(scores)):
        is_finite = np.isfinite(logits[i])
        scores[i] = 1.0 / (1.0 + np.exp(-np.float64(logits[i]))) if is_finite else np.nan
        overflow_count += not is_finite
    return overflow_count
