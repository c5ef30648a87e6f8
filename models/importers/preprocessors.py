"""Load the vocabularies and scalers that `import.toml` references as `FILE:KEY/KEY`."""

import json
from pathlib import Path
from typing import Any

from ctrserve.common.errors import UserError, format_suggestion, format_value
from ctrserve.models.importers.config import NumericGroup
from ctrserve.models.importers.fields import Scaling, read_scaling
from ctrserve.models.importers.safe_pickle import PickledObject, read_pickle


class PreprocessorLoader:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._file_cache: dict[str, Any] = {}

    def load_vocabulary(self, reference: str, names: tuple[str, ...], position: int) -> Any:
        """Return a list of categories in id order, or a dict from category to id."""
        encoder = self._resolve_reference(reference, names[position])
        if isinstance(encoder, PickledObject) and encoder.class_name == "OrdinalEncoder":
            if encoder.get("_infrequent_enabled") or encoder.get("_missing_indices"):
                raise UserError(
                    f"{reference}: an OrdinalEncoder that groups infrequent values or was fitted"
                    " on NaN cannot be imported; save a dict from value to id instead"
                )
            categories = encoder["categories_"]
            return categories[
                _find_column_index(encoder, len(categories), names, position, reference)
            ]
        if isinstance(encoder, PickledObject) and encoder.class_name == "LabelEncoder":
            return encoder["classes_"]
        if not isinstance(encoder, list | dict):
            raise UserError(
                f"{reference} is not a LabelEncoder, an OrdinalEncoder, a list or a dict"
            )
        return encoder

    def load_scaling(self, group: NumericGroup, position: int) -> Scaling:
        reference = group.scaler
        if not isinstance(reference, str):
            return Scaling(
                *(
                    get_feature_setting(setting, group.names, position)
                    for setting in (reference.shift, reference.scale)
                )
            )
        if reference == "none":
            return Scaling()
        return self._load_scaler(reference, group.names, group.columns or group.names, position)

    def load_named_scaling(self, reference: str, name: str, source: str | None) -> Scaling:
        """Load a scaler that has one column, or that records its columns' names."""
        return self._load_scaler(reference, (name,), (source or name,), 0)

    def _load_scaler(
        self, reference: str, names: tuple[str, ...], columns: tuple[str, ...], position: int
    ) -> Scaling:
        scaler = self._resolve_reference(reference, names[position])
        if not isinstance(scaler, PickledObject):
            raise UserError(f"{reference} is not a scikit-learn scaler")
        if names[position] not in (scaler.get("feature_names_in_") or ()):
            names = columns
        return read_scaling(
            scaler, _find_column_index(scaler, scaler["n_features_in_"], names, position, reference)
        )

    def _resolve_reference(self, reference: str, name: str) -> Any:
        file_name, _, keys = reference.partition(":")
        file_name = file_name.replace("{name}", name)
        if file_name not in self._file_cache:
            path = self._directory / file_name
            self._file_cache[file_name] = (
                read_json(path) if path.suffix == ".json" else read_pickle(path)
            )
        node = self._file_cache[file_name]
        for key in keys.split("/") if keys else ():
            key = key.replace("{name}", name)
            items = enumerate(node) if isinstance(node, list | tuple) else ()
            children = node if isinstance(node, dict) else {str(i): item for i, item in items}
            if key not in children:
                suggestion = format_suggestion(key, map(str, list(children)[:1000]))
                raise UserError(
                    f"{reference}: {file_name} has no key {format_value(key)}{suggestion}"
                )
            node = children[key]
        return node


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def get_feature_setting(setting: Any, names: tuple[str, ...], position: int) -> Any:
    """Return one feature's value of `setting`: a scalar for the group, or a list with one per name."""
    if not isinstance(setting, list | tuple):
        return setting
    if len(setting) != len(names):
        raise UserError(
            f"the feature group starting with {format_value(names[0])} has {len(names)} names, but a"
            f" list of {len(setting)} values"
        )
    return setting[position]


def _find_column_index(
    preprocessor: PickledObject,
    column_count: int,
    names: tuple[str, ...],
    position: int,
    reference: str,
) -> int:
    """Return a feature's column index in a scaler or encoder, by name if it stores column names."""
    fitted_names = preprocessor.get("feature_names_in_")
    if fitted_names is None and column_count == len(names):
        return position
    if fitted_names is not None and names[position] in fitted_names:
        return int(fitted_names.index(names[position]))
    if column_count == 1 and ("{name}" in reference or len(names) == 1):
        return 0
    reason = "none has this name" if fitted_names else "list as many names in its block, in order"
    raise UserError(
        f"feature {format_value(names[position])}: {reference} has {column_count} columns; {reason}"
    )
