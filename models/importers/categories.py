"""A feature's categories and table rows, validated against ctrserve's value normalization."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ctrserve.common.errors import FeatureError, UserError, format_value
from ctrserve.features.parsed_values import MISSING
from ctrserve.features.vocabulary import compute_category_keys


class Categories:
    """A vocabulary. `fill` replaces a missing value, and an entry such as NaN is the missing row."""

    def __init__(
        self, name: str, values: Sequence[Any], rows: Sequence[int], unknown_row: int, fill: Any
    ) -> None:
        self.unknown_row = unknown_row
        try:
            keys = compute_category_keys(list(values))
            fill_key = compute_category_keys([fill])[0]
        except FeatureError as error:
            raise UserError(
                f"feature {format_value(name)}, in its vocabulary: {error.reason}"
            ) from None
        all_rows = np.array(rows, np.int64)

        order = np.argsort(keys, kind="stable")
        is_duplicate = keys[order][1:] == keys[order][:-1]
        is_collision = is_duplicate & (all_rows[order][1:] != all_rows[order][:-1])
        for index in np.flatnonzero(is_collision).tolist():
            raise _make_collision_error(
                name, *(values[i] for i in order[index : index + 2].tolist())
            )

        fill_rows = all_rows[keys == fill_key]
        self.missing_row = int(fill_rows[0]) if len(fill_rows) else unknown_row
        for index in np.flatnonzero((keys == MISSING) & (all_rows != self.missing_row)).tolist():
            raise _make_collision_error(name, values[index], None)

        keep_mask = keys != MISSING
        keep_mask[order[1:][is_duplicate]] = False
        self.keys, self.rows = keys[keep_mask], all_rows[keep_mask]
        self.values = [values[index] for index in np.flatnonzero(keep_mask).tolist()]

    def get_rows(self, values: Sequence[Any]) -> list[int]:
        row_by_key = dict(zip(self.keys.tolist(), self.rows.tolist(), strict=True))
        return [
            row_by_key.get(key, self.unknown_row) for key in compute_category_keys(values).tolist()
        ]

    def get_numeric_values(self) -> list[float]:
        """Return the categories that are finite numbers or parse as one."""
        numbers = []
        for value in self.values:
            try:
                numbers.append(float(str(value)))
            except ValueError:
                continue
        return [number for number in numbers if np.isfinite(number)]


def _make_collision_error(name: str, first: Any, second: Any) -> UserError:
    second_text = "a missing value" if second is None else format_value(second)
    return UserError(
        f"feature {format_value(name)}: the model distinguishes {format_value(first)} from"
        f" {second_text}, but ctrserve parses them as one category; rename one of them in the"
        " vocabulary and in requests"
    )
