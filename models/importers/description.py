"""The feature description that `export_module`, `--features` and `import.toml` share."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from ctrserve.common.errors import UserError, format_value
from ctrserve.features.parse_plan import compute_bucket
from ctrserve.features.schema import NO_ROW, Categorical, Column, Cross, Feature, Hash
from ctrserve.models.importers.categories import Categories
from ctrserve.models.importers.fields import parse_numeric_fill
from ctrserve.models.importers.preprocessors import PreprocessorLoader
from ctrserve.models.parity.reference import convert_to_builtins

type FeatureSpecs = Mapping[str, Mapping[str, Any]]

_SPECIAL_ROW_KEYS = ("unknown_row", "missing_row", "padding_row")
_SPARK_SEED = 42


class DescribedFeature(NamedTuple):
    feature: Feature
    categories: Categories | None = None


class _HashKeys(msgspec.Struct):
    hash: Literal["crc32", "murmur3", "murmur3-spark", "fingerprint64", "modulo"]
    hash_buckets: int
    seed: int | None = None
    hash_sign: Literal["unsigned", "signed", "absolute"] | None = None
    hash_input: Literal["text", "int32", "int64"] | None = None


class _BucketKeys(msgspec.Struct):
    boundaries: list[float]
    right: bool = False
    dtype: Literal["float32", "float64"] = "float64"


def describe_features(specs: FeatureSpecs, loader: PreprocessorLoader) -> list[DescribedFeature]:
    """Validate `specs`, and convert them to features. `loader` reads the files that they name."""
    described = []
    for name, spec in specs.items():
        try:
            described.append(_describe_feature({"name": name, **spec}, loader))
        except (ValueError, TypeError, AttributeError, OverflowError) as error:
            if isinstance(error, UserError):
                raise
            raise UserError(f"feature {format_value(name)}: {error}") from None
    features = [item.feature for item in described]
    return [item._replace(feature=_share_column(item.feature, features)) for item in described]


def _describe_feature(fields: dict[str, Any], loader: PreprocessorLoader) -> DescribedFeature:
    """Consume the keys that `Feature` lacks. Its conversion rejects any that remain."""
    categories, table_rows = None, []
    if fields.get("type") == "list":
        _require_keys(fields, "padding_row")
    if fields.get("type") in ("categorical", "list"):
        vocabulary = fields.get("vocabulary")
        if (
            "hash" in fields
            or "cross" in fields
            or (isinstance(vocabulary, str) and vocabulary == "ids")
        ):
            table_rows = _convert_hash(fields)
        else:
            categories = _convert_vocabulary(fields, loader)
            table_rows = categories.rows.tolist()
    elif fields.get("type") == "buckets":
        table_rows = _convert_buckets(fields)
    elif "scaler" in fields:
        if {"shift", "scale"} & fields.keys():
            raise ValueError("scaler excludes shift and scale")
        scaling = loader.load_named_scaling(
            fields.pop("scaler"), fields["name"], fields.get("source")
        )
        fields = scaling._asdict() | fields
    if table_rows := table_rows + [fields[key] for key in _SPECIAL_ROW_KEYS if key in fields]:
        fields["size"] = int(max(table_rows)) + 1
    return DescribedFeature(msgspec.convert(convert_to_builtins(fields), Feature), categories)


def _convert_vocabulary(fields: dict[str, Any], loader: PreprocessorLoader) -> Categories:
    _require_keys(fields, "vocabulary", "unknown_row")
    name, vocabulary = fields["name"], fields.pop("vocabulary")
    if isinstance(vocabulary, str):
        vocabulary = loader.load_vocabulary(vocabulary, (name,), 0)
    elif not isinstance(vocabulary, Mapping) and "first_id" not in fields:
        raise ValueError(
            "vocabulary must map each category to its row, or be a list with first_id,"
            f" got {type(vocabulary).__name__}"
        )
    ids = vocabulary.values() if isinstance(vocabulary, Mapping) else range(len(vocabulary))
    first_id, fill = fields.pop("first_id", 0), fields.pop("fill", None)
    if isinstance(fill, str) and fields.get("lowercase"):
        fill = fill.lower()
    rows = msgspec.convert(convert_to_builtins(list(ids)), list[int])
    categories = Categories(
        name, list(vocabulary), [first_id + row for row in rows], fields["unknown_row"], fill
    )
    is_empty_list = fields["type"] == "list" and fill is None
    fields.setdefault(
        "missing_row", fields["padding_row"] if is_empty_list else categories.missing_row
    )
    return categories


def _convert_hash(fields: dict[str, Any]) -> list[int]:
    """Convert a hash, a cross or `vocabulary = "ids"`. Return the last table row, in a list."""
    if "vocabulary" in fields and "hash" not in fields and "cross" not in fields:
        _require_keys(fields, "size", "unknown_row")
        del fields["vocabulary"]
        options = {"function": "index", "bucket_count": fields.pop("size")}
    else:
        _require_keys(fields, "hash", "hash_buckets")
        options = _get_hash_options(_pop_keys(fields, _HashKeys))
    options["first_row"] = fields.pop("first_id", 0)
    hashing = msgspec.convert(convert_to_builtins(options), Hash)
    if fields.get("weighted"):
        raise ValueError("weighted requires a vocabulary of categories")
    fill = fields.pop("fill", None)
    if "cross" in fields:
        names = msgspec.convert(fields["cross"], list[str])
        if len(names) < 2 or "source" in fields or hashing.takes_integers:
            raise ValueError("cross needs two or more columns, a hash of text, and no source")
        fields["source"] = names[0]
        fields["cross"] = {"other_columns": names[1:], "separator": fields.pop("separator", "_")}
        fields["cross"]["fill"], fill = None if fill is None else str(fill), None
    elif fill is None and not (
        hashing.takes_integers or hashing.first_row or "padding_row" in fields
    ):
        fill = ""
    if fill is not None:
        column = Column(
            "fill", "categorical", hash=hashing, lowercase=bool(fields.get("lowercase"))
        )
        if not 0 <= (bucket := compute_bucket(column, str(fill))) < hashing.bucket_count:
            raise ValueError(f"fill must be a valid id, got {format_value(fill)}")
        fields.setdefault("missing_row", hashing.first_row + bucket)
    fields.setdefault("missing_row", fields.get("padding_row", fields.get("unknown_row", 0)))
    fields.setdefault("unknown_row", fields["missing_row"])
    fields |= {"hashed": True, "hash": hashing}
    return [hashing.first_row + hashing.bucket_count - 1]


def _get_hash_options(keys: _HashKeys) -> dict[str, Any]:
    is_murmur = keys.hash.startswith("murmur3")
    for key in ("seed", "hash_sign", "hash_input"):
        is_supported = is_murmur or (keys.hash == "crc32" and key != "hash_input")
        if getattr(keys, key) is not None and not is_supported:
            raise ValueError(f"{key} does not apply to the hash {format_value(keys.hash)}")
    if not 1 <= keys.hash_buckets <= 2**40:
        raise ValueError(f"hash_buckets must be from 1 to 2**40, got {keys.hash_buckets}")
    default_seed = _SPARK_SEED if keys.hash == "murmur3-spark" else 0
    return {
        "function": keys.hash,
        "bucket_count": keys.hash_buckets,
        "seed": default_seed if keys.seed is None else keys.seed,
        "sign": keys.hash_sign or ("signed" if is_murmur else "unsigned"),
        "input": keys.hash_input or "text",
    }


def _convert_buckets(fields: dict[str, Any]) -> list[int]:
    _require_keys(fields, "boundaries", *(() if "fill" in fields else ("missing_row",)))
    keys, first_id = _pop_keys(fields, _BucketKeys), fields.pop("first_id", 0)
    if any(map(math.isnan, keys.boundaries)):
        raise ValueError("boundaries must not contain NaN")
    starts = [_find_bucket_start(boundary, keys) for boundary in keys.boundaries]
    rows = [first_id + row for row in fields.get("rows", range(len(starts) + 1))]
    fields |= {"boundaries": starts, "rows": rows, "unknown_row": NO_ROW}
    if "fill" in fields and len(rows) > len(starts):
        fill = parse_numeric_fill(fields["name"], convert_to_builtins(fields.pop("fill")))
        fields.setdefault("missing_row", rows[bisect_right(starts, fill)])
    return rows


def _find_bucket_start(boundary: float, keys: _BucketKeys) -> float:
    """Return the least float64 that belongs to the bucket above `boundary`."""
    start = boundary
    if keys.dtype == "float64":
        start = math.nextafter(boundary, math.inf) if keys.right else boundary
    elif math.isfinite(boundary):
        with np.errstate(over="ignore"):
            upper = np.float32(boundary)
            upper = np.nextafter(upper, np.float32(math.inf)) if keys.right else upper
            midpoint = (float(np.nextafter(upper, np.float32(-math.inf))) + float(upper)) / 2
            start = (
                midpoint if np.float32(midpoint) == upper else math.nextafter(midpoint, math.inf)
            )
    return min(max(start, -1e300), 1e300)  # JSON has no infinity, and inputs fit in a float32


def _share_column(feature: Feature, features: list[Feature]) -> Feature:
    """A column is parsed once. If its features differ, a hashed one is a cross of that one column."""
    if not isinstance(feature, Categorical) or not feature.hash or feature.cross:
        return feature
    has_conflict = any(
        isinstance(other, Categorical)
        and (other.column, other.cross) == (feature.column, None)
        and (other.hash, other.lowercase) != (feature.hash, feature.lowercase)
        for other in features
    )
    return (
        replace(feature, cross=Cross(other_columns=(), separator="")) if has_conflict else feature
    )


def _pop_keys[T: msgspec.Struct](fields: dict[str, Any], keys_type: type[T]) -> T:
    values = {key: fields.pop(key) for key in keys_type.__struct_fields__ if key in fields}
    return msgspec.convert(convert_to_builtins(values), keys_type)


def _require_keys(fields: dict[str, Any], *keys: str) -> None:
    for key in keys:
        if key not in fields:
            raise UserError(
                f"feature {format_value(fields['name'])} requires {key}, which has no default"
                " because it must match the model's training"
            )
