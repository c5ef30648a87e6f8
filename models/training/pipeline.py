"""The training entry point, which reads a click log and saves a run."""

import logging
import secrets
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from ctrserve.common.errors import UserError, format_value
from ctrserve.common.filesystem import check_output_directory, open_temporary_file
from ctrserve.data.files.loader import open_table
from ctrserve.data.files.source import Data, DataSource
from ctrserve.data.files.table import Table
from ctrserve.data.fitting.feature_config import FeatureConfig, build_training_column
from ctrserve.data.fitting.label_leaks import find_label_leaks
from ctrserve.data.fitting.null_markers import ESCAPED_NULL, infer_null_values
from ctrserve.data.fitting.spill import SpilledLog
from ctrserve.data.fitting.type_inference import infer_features, infer_list_lengths
from ctrserve.data.fitting.value_formats import infer_value_formats
from ctrserve.features.readers.parser import Parser
from ctrserve.models.run import Run
from ctrserve.models.training.config import TrainingConfig, read_config
from ctrserve.models.training.defaults import apply_defaults
from ctrserve.models.training.trainer import Trainer
from ctrserve.reporting.text_table import format_table

_logger = logging.getLogger(__name__)


def train(
    data: Data,
    out: str | Path,
    *,
    config: str | Path | Mapping[str, Any] | None = None,
    label: str | None = None,
    model: str | None = None,
    valid: Data | None = None,
    device: str = "cpu",
) -> Run:
    """Train on `data`, which is files or a table in memory, save the run in `out`, and return it.

    `config` is a TOML file or an equivalent mapping; `label` and the `model` type override it.
    Training stops early on `valid`, or else on a random split of `data`. Progress goes to stderr.
    """
    output_directory = Path(out)
    check_output_directory(output_directory)
    settings, explicit_model_keys = read_config(config, label, model)
    torch_device = _parse_device(device)
    source = DataSource(data)
    table, settings = _open_log(source, settings)
    for name in settings.exclude_columns or ():
        if name not in table.names:
            table.get_column_index(name)  # raises: a misspelled name would exclude nothing
    are_declared = settings.features is not None
    features = settings.features or _infer_and_print_features(table, settings)
    features = infer_list_lengths(table, features, settings.label)
    features = infer_value_formats(table, features)
    settings = replace(settings, features=features)
    tables = [table] if valid is None else [table, _open_training_table(valid, settings)]
    parser = Parser([build_training_column(name, feature) for name, feature in features.items()])

    with ExitStack() as stack:
        # Spill next to the run, because the system's temporary directory is often a tmpfs.
        spill_files = [stack.enter_context(open_temporary_file(output_directory)) for _ in tables]
        logs = [
            SpilledLog(source_table, parser, settings.label, spill_file, settings.training.seed)
            for source_table, spill_file in zip(tables, spill_files, strict=True)
        ]
        # This is the last read of the log, which may be rotated during training.
        data_sha256 = source.compute_sha256()
        _check_label_leaks(logs[0], table, are_declared)
        settings = apply_defaults(settings, explicit_model_keys, logs[0].row_count)
        ignored_columns = tuple(dict.fromkeys(name for name in table.names if name not in features))
        with torch.random.fork_rng([torch_device] if torch_device.type == "cuda" else []):
            run = Trainer(settings, ignored_columns, torch_device).train_model(*logs)
    run.metrics = {**run.metrics, "data_sha256": data_sha256}
    _save_run(run, output_directory)
    return run


def _save_run(run: Run, output_directory: Path) -> None:
    """Save `run`, beside `output_directory` if that was created during training."""
    try:
        check_output_directory(output_directory)
    except UserError as error:
        fallback = output_directory.absolute()
        fallback = fallback.with_name(f"{fallback.name}-{secrets.token_hex(3)}")
        run.save(fallback)
        raise UserError(f"{error}; the trained run is saved as {fallback}") from None
    run.save(output_directory)


def _open_log(source: DataSource, config: TrainingConfig) -> tuple[Table, TrainingConfig]:
    """Open the training log, and return it with the `[file]` keys that the run remembers."""
    options = config.file.apply_overrides(source.options)
    if options.null_values is not None:
        config = replace(config, file=options)
        return _open_training_table(source, config), config
    table = _open_training_table(
        source, replace(config, file=replace(options, null_values=(ESCAPED_NULL,)))
    )
    names = list(config.features or ()) or [
        name for name in table.names if name not in (config.exclude_columns or ()) and name
    ]
    config = replace(config, file=replace(options, null_values=infer_null_values(table, names)))
    return _open_training_table(source, config) if table.has_text_cells else table, config


def _check_label_leaks(log: SpilledLog, table: Table, are_declared: bool) -> None:
    """Raise if an inferred feature leaks the label. Declaring a feature accepts it."""
    leaks = find_label_leaks(log)
    if not leaks:
        return
    descriptions = ", ".join(f"{format_value(name)} (AUC {auc:.4f})" for name, auc in leaks.items())
    message = f"{table.path}: the label can be predicted from a single column: {descriptions}"
    if not are_declared and len(log.parser.columns) > 1:
        raise UserError(
            f"{message}. If it is known only after the click, add `exclude_columns ="
            f" [{', '.join(map(format_value, leaks))}]` to the config; otherwise declare the"
            " features under [features]"
        )
    _logger.warning("%s; check that it is known before the click", message)


def _parse_device(name: str) -> torch.device:
    device_type, _, index = name.partition(":")
    if name != "cpu" and (device_type != "cuda" or not (index or "0").isdecimal()):
        raise UserError(f"device must be cpu, cuda or cuda:N, got {format_value(name)}")
    if device_type == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise UserError(
            f"PyTorch finds no GPU {name}; it requires a CUDA build and an NVIDIA driver"
        )
    return torch.device(name)


def _open_training_table(data: Data, config: TrainingConfig) -> Table:
    """Open `data`, and check that it has the label column and the declared feature columns."""
    required_names = [config.label, *(config.features or ())]
    table = open_table(
        data,
        [*required_names, *(config.exclude_columns or ())],
        config.columns or (),
        file_options=config.file,
        scan_all_rows=True,
    )
    for name in required_names:
        table.get_column_index(name)
    return table


def _infer_and_print_features(table: Table, settings: TrainingConfig) -> dict[str, FeatureConfig]:
    inferred = infer_features(table, settings.label, settings.exclude_columns or ())
    features = {name: config for name, (config, _) in inferred.items() if config}
    if not features:
        raise UserError(f"{table.path} has no usable feature column besides the label")
    rows = [
        (name, str(config.__struct_config__.tag) if config else "left out", reason)
        for name, (config, reason) in inferred.items()
    ]
    title = "Inferred features; to change them, edit the run's config.toml and train with it:"
    print(title, format_table(("column", "type", "reason"), rows, 3), sep="\n", file=sys.stderr)
    return features
