"""Parsed values: raw values that are validated but not yet looked up, as one int64 matrix.

A category is stored as its key, which is non-negative, and a number as the bits of its float64.
A list occupies `max_length` elements. The sentinels and error codes below are negative as int64
and NaN as float64, so they collide with neither.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ctrserve.features.kernels.intrinsics import jit_inline
from ctrserve.features.layout import make_consecutive_slices
from ctrserve.features.schema import Column

ParsedValues = NDArray[np.int64]
ParsePlan = NDArray[np.void]

# Sentinels.
MISSING = -1
PADDING = -2  # an unused element of a list
ABSENT = -3  # the input omits the column; replaced before the parser returns

# Error codes, which abort parsing.
WRONG_TYPE = -4
TOO_LARGE = -5
INEXACT_ID = -6
TOO_LONG = -7
REQUIRED = -8
DUPLICATE = -9  # the column is in both a row and the context
ROUNDED_ID = -10
AMBIGUOUS_VERSION = -11
AMBIGUOUS_DATE = -12
WRONG_DATE_ORDER = -13
INVALID_TIME = -14
WRONG_LENGTH = -15  # a vector has too few, too many or missing elements
TOO_LONG_TO_CROSS = -16

MAX_TEXT_BYTES = 65_536

# What `custom_rules.parse_custom_value` receives as the length of a value that is not text.
SIGNED_TAG, UNSIGNED_TAG, BOOLEAN_TAG = -1, -2, -3

CATEGORY, NUMBER, LIST = 0, 1, 2

# The bits of a column's `rules`.
TRIM = 1 << 0  # strip leading and trailing spaces
NORMALIZE = 1 << 1  # unify Unicode forms, spaces, ISO 8601 times, exponents and widened float32
VERSION = 1 << 2  # reject a fraction that is not text
STRIP_ZEROS = 1 << 3  # strip an integer's leading zeros
DECIMAL = 1 << 4  # a decimal literal is its number, whatever its trailing zeros
FLOAT32 = 1 << 5  # round a fraction to float32
TIME = 1 << 6
MONTH_FIRST = 1 << 7
DAY_FIRST = 1 << 8
WEIGHTED = 1 << 9  # strip the suffix ":weight"
LOWERCASE = 1 << 10
HASH = 1 << 11  # apply the column's hash function instead of computing a key
RETAIN_TEXT = 1 << 12  # store the text after the parsed value, for a cross


@jit_inline
def is_error_code(parsed_value: int) -> bool:
    return TOO_LONG_TO_CROSS <= parsed_value <= WRONG_TYPE


def make_column_slots(columns: Sequence[Column]) -> dict[str, slice]:
    """Return each column's slice of a row of parsed values."""
    return make_consecutive_slices({column.name: column.max_length for column in columns})
