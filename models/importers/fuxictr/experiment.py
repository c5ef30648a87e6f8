"""Locate and read the files of one FuxiCTR experiment, and check that they are consistent."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
import yaml

from ctrserve.common.errors import UserError, format_value
from ctrserve.models.config_parser import convert_config
from ctrserve.models.importers.preprocessors import read_json
from ctrserve.models.importers.safe_pickle import PickledObject, read_pickle


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The architecture settings, with the model zoo's defaults."""

    model: Literal["DCN", "DCNv2", "xDeepFM"]
    dataset_id: str
    task: Literal["binary_classification"] = "binary_classification"
    embedding_dim: int = 10
    use_features: list[str] | None = None
    feature_specs: list[dict[str, Any]] | None = None
    model_structure: Literal["crossnet_only", "stacked", "parallel", "stacked_parallel"] = (
        "parallel"
    )
    num_cross_layers: int = 3
    use_low_rank_mixture: bool = False
    low_rank: int = 32
    num_experts: int = 4
    dnn_hidden_units: list[int] | msgspec.UnsetType | None = msgspec.UNSET
    stacked_dnn_hidden_units: list[int] | None = None
    parallel_dnn_hidden_units: list[int] | None = None
    cin_hidden_units: tuple[int, ...] = (16, 16, 16)
    dnn_activations: str | list[str | None] | None = "ReLU"
    net_dropout: float | list[float] = 0.0
    batch_norm: bool = False


class FeatureSpec(msgspec.Struct, frozen=True, kw_only=True):
    """A feature of feature_map.json."""

    type: Literal["meta", "numeric", "categorical", "sequence"]
    vocab_size: int | None = None
    max_len: int = 0
    embedding_dim: int | None = None
    feature_encoder: str | list[str] | None = None
    share_embedding: str | None = None
    category_processor: str | None = None
    pretrained_emb: str | None = None
    pretrain_usage: Literal["init", "sum", "concat"] = "init"
    freeze_emb: bool = True
    oov_idx: int = 0


class RawColumn(msgspec.Struct, frozen=True, kw_only=True):
    """An entry of `feature_cols`: the preprocessing applied before the vocabulary or scaler."""

    name: str
    dtype: Literal["str", "int", "float"]
    type: str
    fill_na: str | int | float | msgspec.UnsetType | None = msgspec.UNSET
    preprocess: str | None = None
    normalizer: Literal["StandardScaler", "MinMaxScaler"] | None = None
    splitter: str = "^"
    padding: Literal["pre", "post"] = "post"

    @property
    def fill(self) -> Any:
        is_unset = self.fill_na is msgspec.UNSET
        return {"str": "", "int": 0, "float": 0.0}[self.dtype] if is_unset else self.fill_na


class _FeatureMap(msgspec.Struct):
    features: list[dict[str, dict[str, Any]]]
    labels: list[str] = []


@dataclass
class Experiment:
    config: ModelConfig
    specs: dict[str, FeatureSpec]
    labels: list[str]
    columns: dict[str, RawColumn]
    processor: PickledObject


def find_checkpoint(directory: Path) -> Path:
    paths = sorted(directory.rglob("*.model"))
    if not paths:
        raise UserError(
            f"{directory} contains no FuxiCTR checkpoint, a file named <experiment id>.model"
        )
    if len(paths) > 1:
        example_path = paths[0].relative_to(directory).as_posix()
        raise UserError(
            f"{directory} contains {len(paths)} checkpoints; select one in import.toml, as in"
            f' checkpoint = "{example_path}"'
        )
    return paths[0]


def read_experiment(directory: Path, experiment_id: str) -> Experiment:
    model_sections = _read_sections(directory, "model_config", experiment_id)
    settings = (
        convert_config(model_sections.get("Base") or {}, dict[str, Any], "Base")
        | model_sections[experiment_id]
    )
    dataset_id = convert_config(settings, ModelConfig, experiment_id).dataset_id
    dataset = _read_sections(directory, "dataset_config", dataset_id)[dataset_id]
    config = convert_config(settings | dataset, ModelConfig, experiment_id)

    map_paths = sorted(directory.rglob("feature_map.json"))
    map_paths = [path for path in map_paths if path.parent.name == dataset_id] or map_paths
    if len(map_paths) != 1:
        raise UserError(
            f"{directory} must contain one {dataset_id}/feature_map.json, found {len(map_paths)}"
        )
    feature_map = convert_config(read_json(map_paths[0]), _FeatureMap, str(map_paths[0]))
    processor_path = map_paths[0].with_name("feature_processor.pkl")
    processor = read_pickle(processor_path)
    if not isinstance(processor, PickledObject) or not isinstance(
        processor.get("processor_dict"), dict
    ):
        raise UserError(f"{processor_path} is not FuxiCTR's feature processor")

    columns = _parse_columns(dataset.get("feature_cols"), "feature_cols")
    _require_same_columns(columns, _parse_columns(processor["feature_cols"], processor_path.name))
    _require_same_vocabularies(map_paths[0].with_name("feature_vocab.json"), processor)
    specs = _parse_specs(feature_map, config)
    for name in specs.keys() - columns.keys():
        raise UserError(
            f"{map_paths[0]} has the feature {format_value(name)}, which feature_cols lacks"
        )
    return Experiment(config, specs, feature_map.labels, columns, processor)


def _read_sections(directory: Path, config_name: str, section_name: str) -> dict[str, Any]:
    """Return the sections of the `config_name.yaml` or `config_name/*.yaml` that has `section_name`."""
    path_groups = [[path] for path in sorted(directory.rglob(f"{config_name}.yaml"))]
    path_groups += [
        sorted(path.glob("*.yaml")) for path in sorted(directory.rglob(f"{config_name}/"))
    ]
    matches = []
    for paths in path_groups:
        sections = {name: section for path in paths for name, section in _read_yaml(path).items()}
        if isinstance(sections.get(section_name), dict):
            matches.append(sections)
    if not matches:
        raise UserError(
            f"no {config_name}.yaml under {directory} has a section {format_value(section_name)}"
        )
    if any(
        other.get(key) != matches[0].get(key) for other in matches for key in ("Base", section_name)
    ):
        raise UserError(
            f"several {config_name} files under {directory} differ on"
            f" {format_value(section_name)}; keep one"
        )
    return matches[0]


def _read_yaml(path: Path) -> dict[Any, Any]:
    try:
        return convert_config(yaml.safe_load(path.read_bytes()) or {}, dict[Any, Any], str(path))
    except yaml.YAMLError as error:
        raise UserError(
            f"{path} is not valid safe YAML: {' '.join(str(error).split())[:200]}"
        ) from None


def _expand_names(entries: Any, location: str) -> list[tuple[str, dict[str, Any]]]:
    """Return a (name, entry) pair for each name. An entry's `name` is a string or a list."""
    return [
        (str(name), entry)
        for entry in convert_config(entries, list[dict[str, Any]], location)
        for name in (entry["name"] if isinstance(entry.get("name"), list) else [entry.get("name")])
    ]


def _parse_columns(entries: Any, location: str) -> dict[str, RawColumn]:
    return {
        name: convert_config(
            entry | {"name": name}, RawColumn, f"{location}, feature {format_value(name)}"
        )
        for name, entry in _expand_names(entries, location)
    }


def _parse_specs(feature_map: _FeatureMap, config: ModelConfig) -> dict[str, FeatureSpec]:
    specs = {name: spec for entry in feature_map.features for name, spec in entry.items()}
    overrides = _expand_names(config.feature_specs or [], "feature_specs")
    for name in {*(config.use_features or ()), *dict(overrides)} - specs.keys():
        raise UserError(
            f"the model's config names {format_value(name)}, which feature_map.json lacks"
        )
    for name, override in overrides:
        specs[name] |= override
    names = config.use_features or specs
    return {
        name: convert_config(specs[name], FeatureSpec, f"feature {format_value(name)}")
        for name in names
    }


def _require_same_columns(
    columns: dict[str, RawColumn], fitted_columns: dict[str, RawColumn]
) -> None:
    for name in columns.keys() & fitted_columns.keys():
        for key in RawColumn.__struct_fields__:
            if (value := getattr(columns[name], key)) != getattr(fitted_columns[name], key):
                raise UserError(
                    f"feature {format_value(name)}: the dataset config has {key}"
                    f" {format_value(value)}, but feature_processor.pkl was fitted with a different"
                    " value; use the config that the model was trained with"
                )


def _require_same_vocabularies(path: Path, processor: PickledObject) -> None:
    """Compare the JSON vocabularies with the pickle's, which are used: JSON conflates 5 and "5"."""
    for name, json_vocabulary in convert_config(read_json(path), dict[str, Any], str(path)).items():
        entries = sorted(get_vocabulary(processor, name).items(), key=lambda entry: entry[1])
        if json_vocabulary != {str(value): row for value, row in entries}:
            raise UserError(
                f"feature {format_value(name)}: {path} and feature_processor.pkl differ"
            )


def get_vocabulary(processor: PickledObject, name: str) -> dict[Any, int]:
    tokenizer = processor["processor_dict"].get(f"{name}::tokenizer")
    vocabulary = tokenizer["vocab"] if isinstance(tokenizer, PickledObject) else None
    return convert_config(vocabulary, dict[Any, int], f"the vocabulary of {format_value(name)}")
