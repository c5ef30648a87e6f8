"""The training config, read from TOML or a mapping and validated."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta

from ctrserve.common.errors import UserError, format_suggestion, format_value, truncate_text
from ctrserve.common.file_options import FileOptions
from ctrserve.common.validation import ValidationDetails
from ctrserve.data.fitting.feature_config import FeatureConfig
from ctrserve.models.architecture import Architecture, PositiveInt
from ctrserve.models.config_parser import convert_config, read_toml

_LossWeight = Annotated[float, Meta(ge=0, le=1e6)]


class Hyperparameters(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The `[training]` table. None selects a default that depends on the log."""

    epochs: PositiveInt = 30
    batch_size: Annotated[int, Meta(ge=2)] | None = None
    learning_rate: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    embedding_l2: _LossWeight | None = None
    rare_l2: _LossWeight | None = None
    linear_l2: _LossWeight | None = None
    min_count: PositiveInt | None = None
    id_dropout: Annotated[float, Meta(gt=0, lt=1)] = 0.005
    balance_loss: _LossWeight = 0.0
    negative_keep_rate: Annotated[float, Meta(gt=0, le=1)] = 1.0
    refit: bool | None = None
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0


class TrainingConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    label: Annotated[str, Meta(min_length=1)]
    columns: tuple[str, ...] | None = None
    exclude_columns: tuple[str, ...] | None = None
    file: FileOptions = FileOptions()
    features: dict[str, FeatureConfig] | None = None
    model: Architecture = Architecture()
    training: Hyperparameters = Hyperparameters()

    def to_dict(self) -> dict[str, Any]:
        """Convert to built-in types, omitting None values, which TOML cannot represent."""
        fields: dict[str, Any] = _drop_none_values(msgspec.json.decode(msgspec.json.encode(self)))
        return fields


_STRUCTS_BY_TABLE: dict[str, Any] = {
    "": TrainingConfig,
    "file": FileOptions,
    "model": Architecture,
    "training": Hyperparameters,
}
_STRUCTS_BY_FEATURE_TYPE: dict[str, Any] = {
    struct.__struct_config__.tag: struct for struct in get_args(FeatureConfig)
}


def read_config(
    source: str | Path | Mapping[str, Any] | None, label: str | None, model_type: str | None
) -> tuple[TrainingConfig, set[str]]:
    """Return the config and the keys set in its `[model]`. `label` and `model_type` override it."""
    source_name = "config" if source is None or isinstance(source, Mapping) else str(source)
    fields = dict(read_toml(Path(source)) if isinstance(source, str | Path) else source or {})
    if label is not None:
        fields["label"] = label
    if model_type is not None and isinstance(model := fields.get("model", {}), Mapping):
        fields["model"] = {**model, "kind": model_type}
    if "label" not in fields:
        raise UserError("specify the label column with --label, or with `label` in a config")
    if isinstance(fields.get("features"), Mapping):
        # Convert each feature separately, so that an error message includes its name.
        for name, table in fields["features"].items():
            _convert_table(table, FeatureConfig, source_name, f"features.{truncate_text(name)}")
    config: TrainingConfig = _convert_table(fields, TrainingConfig, source_name, "")
    if config.features is not None and not config.features:
        raise UserError(
            f"{source_name}: [features] is empty; declare a feature, or remove the table to infer them"
        )
    if config.label in (config.features or ()):
        raise UserError(
            f"{source_name}: the label {format_value(config.label)} cannot also be a feature"
        )
    for name in config.exclude_columns or ():
        if name == config.label or name in (config.features or ()):
            raise UserError(
                f"{source_name}: {format_value(name)} is in exclude_columns, but is also"
                f" {'the label' if name == config.label else 'under [features]'}"
            )
    return config, set(fields.get("model", ()))


def _convert_table(table: Any, target_type: Any, source_name: str, key_prefix: str) -> Any:
    """Convert `table` to `target_type`, adding the valid keys or values to a validation error."""

    def format_reason(details: ValidationDetails) -> str:
        key, reason = details.path, details.reason
        if details.unknown_field is not None:
            struct = (
                _STRUCTS_BY_FEATURE_TYPE[table["type"]] if key_prefix else _STRUCTS_BY_TABLE[key]
            )
            suggestion = format_suggestion(details.unknown_field, struct.__struct_fields__)
            return f"unknown key {format_value(details.unknown_field)}{suggestion}"
        if key.startswith("model.") and details.is_invalid_choice:
            field = key.removeprefix("model.").partition("[")[0]
            choices = get_args(Architecture.__annotations__[field])
            if not isinstance(choices[0], str):  # a union of the literal type and a list of it
                choices = get_args(choices[0])
            return f"{reason}; choose from {', '.join(choices)}"
        if key_prefix and (key == f"{key_prefix}.type" or details.missing_field == "type"):
            return f"{reason}; the types are {', '.join(_STRUCTS_BY_FEATURE_TYPE)}"
        return reason

    return convert_config(table, target_type, source_name, key_prefix, format_reason)


def _drop_none_values(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _drop_none_values(item) for key, item in value.items() if item is not None}
