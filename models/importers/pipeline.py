"""Convert a library's model directory to a run."""

from pathlib import Path

from ctrserve.common.errors import UserError, format_value
from ctrserve.common.filesystem import check_output_directory, create_file_atomically
from ctrserve.models.importers import deepctr, rechub
from ctrserve.models.importers.checkpoint import Checkpoint
from ctrserve.models.importers.config import (
    CONFIG_FILE_NAME,
    PLACEHOLDER,
    DeepCtrConfig,
    FuxiCtrSettings,
    ImportConfig,
    read_settings,
)
from ctrserve.models.importers.fuxictr import model as fuxictr
from ctrserve.models.importers.fuxictr.experiment import find_checkpoint
from ctrserve.models.importers.network_builder import NetworkBuilder
from ctrserve.models.importers.sample import generate_synthetic_sample
from ctrserve.models.importers.template import generate_template
from ctrserve.models.parity.comparison import check_predictions
from ctrserve.models.parity.reference import Check, load_reference
from ctrserve.models.run import Run


def import_checkpoint(
    library: str,
    folder: str | Path,
    out: str | Path,
    *,
    check: Check = None,
    config: str | Path | None = None,
) -> Run:
    """Import the model that "fuxictr", "deepctr" or "rechub" saved in `folder`, as the run `out`.

    `check` is raw rows and the library's predictions for them, or False to skip the comparison.
    `config` is the path of `import.toml`, by default in `folder`; if it is required and missing, a
    template is written.
    """
    directory, output_directory = Path(folder), Path(out)
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory; pass the directory of the model's files")
    check_output_directory(output_directory)
    builder, checkpoint = _read_library_model(library, directory, Path(config) if config else None)
    checkpoint.require_all_consumed()
    run = Run(*builder.build_network(), sample=[])
    provenance = {"library": library, "checkpoint": checkpoint.name}
    run.metrics = {"imported": provenance}
    if reference := load_reference(check, run.encoder):
        run.metrics["check"] = check_predictions(reference, run.encoder, run.compute_logits)
        run.sample = reference.raw_rows
    else:
        run.sample, run.sample_is_synthetic = generate_synthetic_sample(builder.fields), True
    run.save(output_directory)
    return run


def _read_library_model(
    library: str, directory: Path, config_path: Path | None
) -> tuple[NetworkBuilder, Checkpoint]:
    path = config_path or directory / CONFIG_FILE_NAME
    if library == "fuxictr":
        has_config = config_path or path.exists()
        settings = read_settings(path, FuxiCtrSettings) if has_config else FuxiCtrSettings()
        checkpoint_name = settings.checkpoint
        checkpoint = Checkpoint(
            directory / checkpoint_name if checkpoint_name else find_checkpoint(directory)
        )
        return fuxictr.read_model(directory, settings, checkpoint), checkpoint
    if library == "deepctr":
        deepctr_config, checkpoint = _load_config_or_write_template(
            library, directory, path, DeepCtrConfig
        )
        return deepctr.read_model(directory, deepctr_config, checkpoint), checkpoint
    if library == "rechub":
        config, checkpoint = _load_config_or_write_template(library, directory, path, ImportConfig)
        return rechub.read_model(directory, config, checkpoint), checkpoint
    raise UserError(
        f'the library must be "fuxictr", "deepctr" or "rechub", got {format_value(library)}'
    )


def _load_config_or_write_template[Config: ImportConfig](
    library: str, directory: Path, path: Path, config_type: type[Config]
) -> tuple[Config, Checkpoint]:
    if path.exists():
        config = read_settings(path, config_type)
        return config, Checkpoint(directory / config.checkpoint)
    text = generate_template(library, directory)
    try:
        with create_file_atomically(path) as file:
            file.write(text.encode())
    except OSError as error:
        hint = "pass a different path with --config"
        raise UserError(f"cannot write the template {path}: {error.strerror}; {hint}") from None
    raise UserError(
        f"{library} saves no preprocessing, so a template was written to {path}: replace each"
        f' "{PLACEHOLDER}" in it and rerun the import'
    )
