"""The schema of `import.toml`: the settings that a library's saved files omit."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ctrserve.common.errors import UserError
from ctrserve.models.config_parser import convert_config, read_toml

CONFIG_FILE_NAME = "import.toml"
PLACEHOLDER = "???"


class _StrictStruct(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Settings(_StrictStruct, frozen=True, kw_only=True):
    """The settings common to all libraries. The tuples contain column names."""

    checkpoint: str | None = None
    label: str | None = None
    context: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()


class FuxiCtrSettings(Settings, frozen=True, kw_only=True):
    precomputed: tuple[str, ...] = ()  # features whose `preprocess` function the client applies


class _Group(_StrictStruct, frozen=True, kw_only=True, tag_field="type"):
    """Features with the same preprocessing. "{name}" in a setting expands to each feature's name."""

    names: Annotated[tuple[str, ...], Meta(min_length=1)]
    columns: tuple[str, ...] | None = None  # the request columns, if they differ from `names`


class _EmbeddedGroupBase(_Group, frozen=True, kw_only=True):
    vocabulary: str | list[Any] | dict[str, int]
    unknown: Literal["mean", "zeros", "missing"] | Annotated[int, Meta(ge=0)]
    fill: str | int | float | None = None
    first_id: Annotated[int, Meta(ge=0)] | None = None
    table: str = "{name}"


class CategoricalGroup(_EmbeddedGroupBase, frozen=True, kw_only=True, tag="categorical"):
    pass


class BucketsGroup(_EmbeddedGroupBase, frozen=True, kw_only=True, tag="buckets"):
    rule: Literal["rechub-log-square", "fuxictr-log-square"] | list[float]
    right: bool = False


class ListGroup(_EmbeddedGroupBase, frozen=True, kw_only=True, tag="list"):
    separator: str
    max_length: Annotated[int, Meta(ge=1, le=100_000)]
    keep: Literal["first", "last"]
    pooling: Literal["mean", "sum", "max"]
    mask: Literal["padding-id", "length", "none"]
    padding_id: int = 0


class Affine(_StrictStruct, frozen=True, kw_only=True):
    shift: float | list[float]
    scale: float | list[float]


class NumericGroup(_Group, frozen=True, kw_only=True, tag="numeric"):
    fill: float | list[float]
    scaler: str | Affine
    log: bool = False


EmbeddedGroup = CategoricalGroup | BucketsGroup | ListGroup


class ImportConfig(Settings, frozen=True, kw_only=True):
    """The config for libraries that save only weights."""

    checkpoint: str
    features: tuple[EmbeddedGroup | NumericGroup, ...] | dict[str, dict[str, Any]]
    activation: str | None = None


class DeepCtrConfig(ImportConfig, frozen=True, kw_only=True):
    cin_activation: str | None = None
    linear_features: tuple[str, ...] | None = None
    dnn_features: tuple[str, ...] | None = None


def read_settings[T](path: Path, config_type: type[T]) -> T:
    document = read_toml(path)
    groups = document.get("features")
    tables = [document, *groups] if isinstance(groups, list) else [document]
    placeholder_keys = {
        key: None
        for table in tables
        if isinstance(table, dict)
        for key, value in table.items()
        if value == PLACEHOLDER
        or (key == "names" and isinstance(value, list) and PLACEHOLDER in value)
    }
    if placeholder_keys:
        raise UserError(f'{path}: replace the "{PLACEHOLDER}" in {", ".join(placeholder_keys)}')
    return convert_config(document, config_type, str(path))
