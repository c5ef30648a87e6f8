"""Parsing of the label column in its common formats."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrserve.common.errors import FeatureError, format_value
from ctrserve.data.files.json_values import format_scalar, to_json_values

_LABELS_BY_WORD = {"true": 1, "yes": 1, "t": 1, "y": 1, "false": 0, "no": 0, "f": 0, "n": 0}
_ACCEPTED_FORMATS = "1 or 0, true or false, yes or no, 1 or -1"
_INVALID_LABEL = 2


class LabelParser:
    """Parses the label column `name` of one file, chunk by chunk."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._negative_label: int | None = None  # 0 or -1, whichever occurs first in the file

    def parse_column(self, column: Any) -> NDArray[np.bool_]:
        """Return True for each click. Raise `FeatureError` on an invalid or inconsistent label."""
        if isinstance(column, list) or pa.types.is_nested(column.type):
            column = pa.array(map(format_scalar, to_json_values(column)), pa.string())
        encoded = column.cast(pa.string()).fill_null("").dictionary_encode()
        texts, text_indices = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
        labels = np.array([_parse_label(text) for text in texts], np.int8)[text_indices]
        if (labels == _INVALID_LABEL).any():
            row_index = int((labels == _INVALID_LABEL).argmax())
            received = format_value(texts[text_indices[row_index]] or None)
            raise self._make_error(
                row_index, f"expected a label ({_ACCEPTED_FORMATS}), got {received}"
            )
        negative_rows = np.flatnonzero(labels != 1)
        if self._negative_label is None and len(negative_rows):
            self._negative_label = int(labels[negative_rows[0]])
        if len(inconsistent_rows := negative_rows[labels[negative_rows] != self._negative_label]):
            reason = "the labels contain both 0 and -1; use one value for every row with no click"
            raise self._make_error(int(inconsistent_rows[0]), reason)
        is_click: NDArray[np.bool_] = labels == 1
        return is_click

    def _make_error(self, row_index: int, reason: str) -> FeatureError:
        return FeatureError(self.name, reason, column=self.name, row=row_index)


def _parse_label(text: str) -> int:
    try:
        value = float(_LABELS_BY_WORD.get(text.strip().lower(), text))
    except ValueError:
        return _INVALID_LABEL
    return int(value) if value in (1, 0, -1) else _INVALID_LABEL
