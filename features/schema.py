"""Fitted features: all the state, except the vocabulary, that maps a raw value to a model input.

A *column* is a named input. A *feature* reads one column; several features may read the same column.
A *row* here is a row of the feature's own embedding table.
"""

from typing import Annotated, Literal, NamedTuple

import msgspec

from ctrserve.common.errors import UserError, format_value, truncate_text
from ctrserve.common.file_options import FileOptions

NO_ROW = -1
"""The row index of a value that has no embedding: it is encoded as zeros and excluded from pooling."""

RESERVED_ROWS = 2
"""A hashed feature's buckets start after its unknown and missing rows."""

MAX_SEPARATOR_BYTES = 8
MAX_CROSSED_COLUMNS, MAX_CROSSED_BYTES = 8, 127
RETAINED_TEXT_WIDTH = (1 + MAX_CROSSED_BYTES) // 8  # in parsed values, with the length byte
FLOAT32_MAX = 3.4028234663852886e38
_MAX_MODEL_INPUT = 1e30

ParseAs = Literal["text", "version", "padded-integer", "number", "float64", "time"]
"""Which representations of a value are equivalent. Training decides it for each column."""

DateOrder = Literal["month-first", "day-first"]
DefaultValue = str | int | float | bool | tuple[str | int | float | bool, ...]


class _StoredStruct(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class _Feature(_StoredStruct, frozen=True, kw_only=True, tag_field="type"):
    name: str
    source: str | None = None  # the column's name, if it differs from `name`
    context: bool = False
    optional: bool = False
    required: bool = False  # declared as not optional, so no earlier version can make it optional
    default: DefaultValue | None = None  # the value of an absent key
    parse_as: ParseAs | None = None  # None in format 1 and in imported models: text is verbatim
    date_order: DateOrder | None = None

    @property
    def column(self) -> str:
        return self.source or self.name

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,)


class Hash(_StoredStruct, frozen=True, kw_only=True):
    """A user's own mapping of a value to a row: `first_row + function(value) % bucket_count`.

    "index" takes an integer as it is, and one that is out of range as unknown.
    """

    function: Literal["crc32", "murmur3", "murmur3-spark", "fingerprint64", "modulo", "index"]
    bucket_count: Annotated[int, msgspec.Meta(ge=1, le=2**40)]
    first_row: int = 0
    seed: int = 0
    sign: Literal["unsigned", "signed", "absolute"] = "unsigned"  # of a 32-bit digest
    input: Literal["text", "int32", "int64"] = "text"

    @property
    def takes_integers(self) -> bool:
        return self.function in ("modulo", "index") or self.input != "text"


class Cross(_StoredStruct, frozen=True, kw_only=True):
    """The hashed text is that of the feature's column and of `other_columns`, joined."""

    other_columns: tuple[str, ...]
    separator: str
    fill: str | None = None  # the text of a missing value; without it, the cross is missing


class _EmbeddedFeature(_Feature, frozen=True, kw_only=True):
    size: int  # the table's row count, including reserved rows
    unknown_row: int = 0
    missing_row: int = 1


class Categorical(_EmbeddedFeature, frozen=True, kw_only=True, tag="categorical"):
    """One category, mapped to a row by the vocabulary or, if `hashed`, by key modulo bucket count."""

    hashed: bool = False
    hash: Hash | None = None  # if `hashed`, replaces the key modulo bucket count
    lowercase: bool = False
    cross: Cross | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column, *(self.cross.other_columns if self.cross else ()))


class CategoryList(_EmbeddedFeature, frozen=True, kw_only=True, tag="list"):
    """Up to `max_length` categories whose embeddings are pooled into one."""

    max_length: int
    hashed: bool = False
    hash: Hash | None = None
    lowercase: bool = False
    separator: str = ","
    pooling: Literal["mean", "sum", "max"] = "mean"
    keep: Literal["first", "last"] = "first"
    weighted: bool = False  # items are "id:weight", of which the id is the category
    missing_row: int = NO_ROW
    padding_row: int = NO_ROW


class Buckets(_EmbeddedFeature, frozen=True, kw_only=True, tag="buckets"):
    """A bucketized number: its row is `rows[i]`, where i is the count of boundaries <= the number."""

    boundaries: tuple[float, ...]
    rows: tuple[int, ...]


class VectorElement(_StoredStruct, frozen=True, kw_only=True):
    """The position of a number in a column whose values are lists of exactly `size` numbers."""

    index: int
    size: int
    separator: str = ","


class Numeric(_Feature, frozen=True, kw_only=True, tag="numeric"):
    """A number: `(f(x) - shift) / scale` clamped to `clip`, where f is sign(x) log(1 + |x|) if `log`."""

    encoding: Literal["scalar", "embedding"] = "scalar"
    fill: float = 0.0  # the raw value imputed for a missing value
    log: bool = False
    shift: float = 0.0
    scale: float = 1.0
    clip: tuple[float, float] | None = None
    element: VectorElement | None = None


Feature = Categorical | CategoryList | Buckets | Numeric


class Column(NamedTuple):
    """The parsing options of one input column, which apply before any fitted state."""

    name: str
    value_type: Literal["categorical", "numeric", "list"]
    optional: bool = False
    max_length: int = 1
    separator: str = ""
    keep: Literal["first", "last"] = "first"
    max_magnitude: float = FLOAT32_MAX  # a greater magnitude would overflow the model
    trimmed: bool = False  # strip leading and trailing spaces from text
    weighted: bool = False
    is_vector: bool = False  # a list of exactly `max_length` numbers, rather than of categories
    default: DefaultValue | None = None
    parse_as: ParseAs | None = None
    date_order: DateOrder | None = None
    hash: Hash | None = None
    lowercase: bool = False
    retains_text: bool = False  # for a cross; `max_length` includes RETAINED_TEXT_WIDTH


class Schema(_StoredStruct, frozen=True, kw_only=True):
    """A model's features. `ignored` holds the training file's other columns, which clients may send."""

    features: tuple[Feature, ...]
    label: str | None = None
    ignored: tuple[str, ...] = ()
    file_columns: tuple[str, ...] = ()  # the columns of a file that has no header
    # The default is how format 1 and the imported libraries read a text file.
    file_options: FileOptions = FileOptions(quoting=True)
    trimmed: bool = False  # False for an imported model, whose library distinguished "a " from "a"

    def __post_init__(self) -> None:
        names = [feature.name for feature in self.features]
        if not names:
            raise UserError("a model needs at least one feature")
        for feature in self.features:
            if names.count(feature.name) > 1:
                raise UserError(f"two features are named {format_value(feature.name)}")
            if (feature.parse_as or feature.date_order) and not self.trimmed:
                raise UserError(
                    f"feature {format_value(feature.name)}: parse_as and date_order apply only"
                    " to a model that ctrserve trains"
                )
            _validate_feature(feature)
        self.get_columns()

    def get_columns(self) -> tuple[Column, ...]:
        """Return the columns that the features read, in order of first use."""
        columns: dict[str, Column] = {}
        crosses = [f for f in self.features if isinstance(f, Categorical) and f.cross]
        for feature in (f for f in self.features if f not in crosses):
            column = _make_column(feature)._replace(trimmed=self.trimmed)
            previous = columns.get(column.name, column)
            if (
                previous._replace(optional=column.optional, max_magnitude=column.max_magnitude)
                != column
            ):
                raise UserError(
                    f"features read the column {format_value(column.name)} with conflicting options"
                )
            columns[column.name] = column._replace(
                optional=column.optional and previous.optional,
                max_magnitude=min(column.max_magnitude, previous.max_magnitude),
            )
        for feature in crosses:
            for name in feature.columns:
                column = columns.get(name, Column(name, "categorical", optional=True))
                if column.value_type != "categorical":
                    raise UserError(
                        f"feature {format_value(feature.name)} hashes the text of the column"
                        f" {format_value(name)}, which another feature reads as a number or a list"
                    )
                columns[name] = column._replace(
                    optional=column.optional and (feature.optional or column.default is not None),
                    max_length=1 + RETAINED_TEXT_WIDTH,
                    retains_text=True,
                )
        return tuple(columns.values())


def _make_column(feature: Feature) -> Column:
    column = Column(
        feature.column,
        "numeric",
        optional=feature.optional or feature.default is not None,
        default=feature.default,
        parse_as=feature.parse_as,
        date_order=feature.date_order,
    )
    if isinstance(feature, Categorical | CategoryList):
        column = column._replace(hash=feature.hash, lowercase=feature.lowercase)
    if isinstance(feature, Categorical):
        return column._replace(value_type="categorical")
    if isinstance(feature, CategoryList):
        return column._replace(
            value_type="list",
            max_length=feature.max_length,
            separator=feature.separator,
            keep=feature.keep,
            weighted=feature.weighted,
        )
    if isinstance(feature, Numeric) and (element := feature.element):
        column = column._replace(
            value_type="list", is_vector=True, max_length=element.size, separator=element.separator
        )
    if isinstance(feature, Numeric) and not feature.log and feature.clip is None:
        max_magnitude = min(FLOAT32_MAX, _MAX_MODEL_INPUT * abs(feature.scale))
        return column._replace(max_magnitude=max_magnitude)
    return column


def _validate_feature(feature: Feature) -> None:
    """Reject a feature that would index out of bounds: the compiled encoder has no bounds checks."""
    name = format_value(feature.name)
    if isinstance(feature, Numeric):
        if feature.scale == 0:
            raise UserError(f"feature {name}: scale must not be 0")
        if (element := feature.element) and not 0 <= element.index < element.size:
            raise UserError(
                f"feature {name}: index must be from 0 to {element.size - 1}, got {element.index}"
            )
        return
    rows = [feature.unknown_row, feature.missing_row]
    if isinstance(feature, Buckets):
        rows += feature.rows
        if len(feature.rows) != len(feature.boundaries) + 1:
            raise UserError(
                f"feature {name}: rows must have one more element than boundaries,"
                f" got {len(feature.rows)} rows and {len(feature.boundaries)} boundaries"
            )
        if list(feature.boundaries) != sorted(feature.boundaries):
            raise UserError(
                f"feature {name}: boundaries must be in ascending order,"
                f" got {truncate_text(str(feature.boundaries))}"
            )
    elif feature.hash:
        rows += [feature.hash.first_row, feature.hash.first_row + feature.hash.bucket_count - 1]
    elif feature.hashed and feature.size <= RESERVED_ROWS:
        raise UserError(
            f"feature {name}: size must be greater than {RESERVED_ROWS} if hashed, got {feature.size}"
        )
    if isinstance(feature, Categorical) and (cross := feature.cross):
        text_length = max(len(text.encode()) for text in (cross.separator, cross.fill or ""))
        if len(feature.columns) > MAX_CROSSED_COLUMNS or text_length > MAX_CROSSED_BYTES:
            raise UserError(
                f"feature {name}: a cross may have at most {MAX_CROSSED_COLUMNS} columns, and a"
                f" separator and a fill of at most {MAX_CROSSED_BYTES} bytes"
            )
    if isinstance(feature, CategoryList):
        rows.append(feature.padding_row)
    if not NO_ROW <= min(rows) <= max(rows) < feature.size:
        raise UserError(
            f"feature {name}: row indices must be from {NO_ROW} to {feature.size - 1},"
            f" got {min(rows)} to {max(rows)}"
        )
