"""Conversion of dates and times, as text or epoch numbers, to epoch milliseconds.

A date is its midnight, and a time without an offset is in UTC.
"""

import math

from ctrserve.features.kernels.intrinsics import jit_inline, jit_internal, load_u8
from ctrserve.features.parsed_values import (
    AMBIGUOUS_DATE,
    DAY_FIRST,
    INVALID_TIME,
    MISSING,
    MONTH_FIRST,
    TIME,
    WRONG_DATE_ORDER,
)

_PLUS, _COMMA, _MINUS, _POINT, _SLASH, _ZERO, _COLON, _SPACE = b"+,-./0: "
_A, _C, _M, _P, _T, _U, _Z = b"ACMPTUZ"
_UPPER_CASE_MASK = 0xDF
_DAY_MS = 86_400_000
_CENTURY_PIVOT = 69  # as in POSIX, a two-digit year is from 1969 to 2068


@jit_internal
def convert_epoch(value: float) -> tuple[int, int]:
    """Convert epoch milliseconds, microseconds or nanoseconds. Return the result and a status.

    The status is an error code for what could be epoch seconds, YYYYMMDD or a spreadsheet's day
    number. A number under 1,000 is a placeholder such as -1, and is accepted.
    """
    magnitude = abs(value)
    if not magnitude < 1e19 or (1e3 <= magnitude < 1e10 and value % _DAY_MS != 0):
        return 0, INVALID_TIME
    # The thresholds are above 9999-12-31, a common placeholder, in the next larger unit.
    divisor = 1e6 if magnitude >= 3e17 else 1e3 if magnitude >= 3e14 else 1.0
    return math.floor(value / divisor + 5e-4), 0  # float64 rounds nanoseconds by up to 256


@jit_internal
def parse_time_text(rules: int, address: int, end: int) -> tuple[int, int]:
    """Return epoch milliseconds and a status: 0, MISSING or an error code.

    Without the rule TIME, only ISO 8601 text that starts with a date is valid.
    """
    first, cursor = _read_digits(address, end)
    separator = _peek_byte(cursor, end)
    if cursor == address or not (rules & TIME or (separator == _MINUS and cursor == address + 4)):
        return 0, INVALID_TIME
    if separator == _COLON:
        return _parse_time_of_day(address, end)
    second, second_end = _read_digits(cursor + 1, end)
    third, date_end = _read_digits(second_end + 1, end)
    if not _MINUS <= separator <= _SLASH or _peek_byte(second_end, end) != separator:
        return 0, INVALID_TIME
    year, month, day, status = first, second, third, 0
    if cursor - address != 4:
        year, year_length = third, date_end - second_end - 1
        if year_length == 2 and separator == _SLASH:
            year += 2000 - 100 * (year >= _CENTURY_PIVOT)
        elif year_length != 4:
            return 0, INVALID_TIME
        month, day, status = _order_month_and_day(rules, separator, first, second)
    elif not rules & TIME and date_end != address + 10:
        return 0, INVALID_TIME
    elif rules & TIME and year + month + day == 0:  # MySQL's zero date
        return 0, MISSING
    day_count = _count_days(year, month) + day - 1
    if not (1 <= month <= 12 and day >= 1 and day_count < _count_days(year, month + 1)):
        return 0, INVALID_TIME
    if date_end == end or status:
        return day_count * _DAY_MS, status
    date_end += _peek_byte(date_end, end) == _COMMA
    delimiter = _peek_byte(date_end, end)
    milliseconds, status = _parse_time_of_day(date_end + 1, end)
    is_delimited = delimiter in (_T, _SPACE)
    return day_count * _DAY_MS + milliseconds, status if is_delimited else INVALID_TIME


@jit_inline
def _order_month_and_day(
    rules: int, separator: int, first: int, second: int
) -> tuple[int, int, int]:
    """Return the month, the day and an error code or 0. A date with points starts with the day."""
    if separator == _POINT:
        return second, first, 0
    if first > 12:
        return second, first, WRONG_DATE_ORDER if rules & MONTH_FIRST else 0
    if second > 12:
        return first, second, WRONG_DATE_ORDER if rules & DAY_FIRST else 0
    if rules & DAY_FIRST:
        return second, first, 0
    return first, second, 0 if rules & MONTH_FIRST or first == second else AMBIGUOUS_DATE


@jit_internal
def _parse_time_of_day(address: int, end: int) -> tuple[int, int]:
    """Parse `H:MM[:SS[.fraction]][ AM|PM][Z| UTC|+HH[[:]MM]]`. Return milliseconds and a status."""
    hour, hour_end = _read_digits(address, end)
    minute, cursor = _read_digits(hour_end + 1, end)
    is_valid = _peek_byte(hour_end, end) == _COLON and address < hour_end == cursor - 3
    second = millisecond = 0
    if _peek_byte(cursor, end) == _COLON:
        second, cursor = _read_digits(cursor + 1, end)
        if _peek_byte(cursor, end) == _POINT:
            cursor, digit_weight = cursor + 1, 100
            while 0 <= _peek_byte(cursor, end) - _ZERO <= 9:
                millisecond += digit_weight * (load_u8(cursor) - _ZERO)
                cursor, digit_weight = cursor + 1, digit_weight // 10
    cursor += _peek_byte(cursor, end) == _SPACE
    suffix = _peek_byte(cursor, end)
    letter, next_letter = suffix & _UPPER_CASE_MASK, _peek_byte(cursor + 1, end) & _UPPER_CASE_MASK
    offset_minutes = 0
    if (letter in (_A, _P)) and next_letter == _M and hour <= 12:
        hour, cursor = hour % 12 + 12 * (letter == _P), cursor + 2
    elif letter == _Z:
        cursor += 1
    elif letter == _U and next_letter == _T and _peek_byte(cursor + 2, end) == _C:
        cursor += 3
    elif suffix in (_PLUS, _MINUS):
        offset_hours, cursor = _read_digits(cursor + 1, min(end, cursor + 3))
        offset_minutes, cursor = _read_digits(cursor + (_peek_byte(cursor, end) == _COLON), end)
        offset_minutes = (60 * offset_hours + offset_minutes) * (1 if suffix == _PLUS else -1)
    is_valid = is_valid and cursor == end and hour < 24 and minute < 60 and second <= 60
    seconds = 60 * (60 * hour + minute - offset_minutes) + second
    return 1000 * seconds + millisecond, 0 if is_valid else INVALID_TIME


@jit_inline
def _peek_byte(address: int, end: int) -> int:
    return load_u8(address) if address < end else 0


@jit_internal
def _read_digits(address: int, end: int) -> tuple[int, int]:
    """Return the value of up to 4 digits, and the address after them."""
    value, end = 0, min(end, address + 4)
    while address < end and 0 <= load_u8(address) - _ZERO <= 9:
        value, address = 10 * value + load_u8(address) - _ZERO, address + 1
    return value, address


@jit_inline
def _count_days(year: int, month: int) -> int:
    """Return the days from 1970-01-01 to the first of `month`, which is from 1 to 13."""
    # Years start in March here, so that the leap day is their last.
    year, month = year - (month < 3), (month + 9) % 12
    leap_day_count = year // 4 - year // 100 + year // 400
    return 365 * year + leap_day_count + (153 * month + 2) // 5 - 719_468
