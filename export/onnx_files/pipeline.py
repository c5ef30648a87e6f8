"""Export an ONNX file, given a description of its features."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ctrserve.common.errors import UserError
from ctrserve.data.files.source import Data
from ctrserve.export.feature_description import (
    FeatureSpecs,
    build_encoder,
    find_max_index_categories,
)
from ctrserve.export.graph_evaluation import EvaluationError
from ctrserve.export.onnx_files.inputs import bind_inputs, check_table_sizes
from ctrserve.export.onnx_files.loader import load_onnx_file
from ctrserve.export.onnx_files.output import OutputType, bind_output
from ctrserve.export.pipeline import SourceModel, publish_model
from ctrserve.export.precision.accuracy import AccuracyBudget
from ctrserve.export.synthetic_sample import generate_rows
from ctrserve.export.user_model import build_logit_function, load_sample_rows, rewrite_user_graph
from ctrserve.models.config_parser import convert_config, read_toml
from ctrserve.models.parity.reference import Check, load_reference
from ctrserve.runtime.store.bundle import Precision
from ctrserve.runtime.store.model_store import check_model_directory

_SYNTHETIC_ROW_COUNT = 256


class _FeatureFile(msgspec.Struct, forbid_unknown_fields=True):
    features: dict[str, dict[str, Any]]
    label: str | None = None
    output: str | None = None
    output_type: OutputType | None = None


def export_onnx(
    model: str | Path,
    features: str | Path | FeatureSpecs,
    out: str | Path,
    *,
    check: Check = None,
    sample: Data | Sequence[Mapping[str, Any]] | None = None,
    label: str | None = None,
    output: str | None = None,
    output_type: OutputType | None = None,
    precision: Precision = "fp32",
    valid: Data | None = None,
    hold: bool = False,
    version: int | None = None,
    force: bool = False,
    max_auc_drop: float | None = None,
    max_mean_shift: float | None = None,
) -> Path:
    """Publish the file `model` as the next version of `out` (`STORE/NAME`). Return the bundle's path.

    `features` is a TOML file, or its `[features]` table. `label`, `output` and `output_type` override
    the file's keys. `check` is raw rows and your own probabilities for them, or False to skip that
    comparison. `sample` holds raw rows for the other checks, and defaults to `valid` or those rows.
    """
    check_model_directory(Path(out))
    if isinstance(features, Mapping):
        description = _FeatureFile({name: dict(spec) for name, spec in features.items()})
    else:
        description = _read_feature_file(Path(features))
    specs = description.features
    input_names = {name: spec.pop("input") for name, spec in specs.items() if "input" in spec}
    directory = Path() if isinstance(features, Mapping) else Path(features).parent
    encoder = build_encoder(specs, label or description.label, directory)
    reference = load_reference(check, encoder)
    graph_model = load_onnx_file(Path(model))
    if (sample := valid if sample is None else sample) is not None:
        rows = load_sample_rows(sample, encoder)
    elif reference:
        rows = list(reference.raw_rows)
    elif precision == "fp32":
        rows = generate_rows(encoder, _SYNTHETIC_ROW_COUNT, np.random.default_rng(0))
    else:
        raise UserError(f"{precision} is evaluated on real rows; pass a file of rows with --valid")
    rows.append(rows[0] | find_max_index_categories(specs))
    bind_inputs(graph_model.graph, encoder.layout, input_names)
    output, output_type = output or description.output, output_type or description.output_type
    tensors = encoder.encode_features(rows)
    try:
        bind_output(graph_model, output, output_type, tensors)
    except EvaluationError:
        check_table_sizes(graph_model, encoder.layout, tensors)
        raise
    compute_logits = build_logit_function(graph_model)
    source = SourceModel(
        model_type="onnx",
        encoder=encoder,
        sample=rows,
        build_graph=partial(rewrite_user_graph, graph_model, encoder, rows, compute_logits),
        compute_reference_logits=compute_logits,
        reference=reference,
    )
    budget = AccuracyBudget(max_auc_drop=max_auc_drop, max_mean_shift=max_mean_shift)
    return publish_model(source, Path(out), precision, valid, hold, force, budget, version)


def _read_feature_file(path: Path) -> _FeatureFile:
    try:
        return convert_config(read_toml(path), _FeatureFile, str(path))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
