"""A run: a trained model in a directory, with everything needed to score raw rows in PyTorch."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
import safetensors.torch
import tomli_w
import torch
from numpy.typing import NDArray

from ctrserve.common.checksums import CHECKSUM_PLACEHOLDER, compute_file_checksum, insert_checksum
from ctrserve.common.errors import UserError
from ctrserve.common.filesystem import RUN_RECORD_FILE, create_directory_atomically
from ctrserve.common.stored_format import Fields, StoredFormat
from ctrserve.features.base_scorer import RowScorer
from ctrserve.features.encoder import Encoder
from ctrserve.features.layout import Tensors
from ctrserve.features.schema import Schema
from ctrserve.features.vocabulary import Vocabulary
from ctrserve.models.architecture import Architecture
from ctrserve.models.network import Network
from ctrserve.models.run_integrity import (
    DATA_FILES,
    SAMPLE_FILE,
    WEIGHTS_FILE,
    reject_zeroed_files,
    verify_checksums,
)

_CONFIG_FILE = "config.toml"
_BATCH_ROWS = 1024


class _RunRecord(msgspec.Struct, kw_only=True):
    architecture: Architecture
    schema: Schema
    config: dict[str, Any]
    metrics: dict[str, Any]
    sample_is_synthetic: bool
    # Must be the last field, for `insert_checksum`. Empty in format 1.
    checksums: dict[str, str] = {}


def _migrate_format_1(fields: Fields) -> Fields:
    fields["sample_is_synthetic"] = fields.pop("sample_is_made_up")
    return fields


_RUN_FORMAT = StoredFormat(_RunRecord, [_migrate_format_1])


def compute_torch_logits(module: torch.nn.Module, tensors: Tensors) -> NDArray[np.float32]:
    """Run a module that maps `(ids, numbers)` to logits, one batch at a time."""
    batches = zip(*(torch.from_numpy(array).split(_BATCH_ROWS) for array in tensors), strict=True)
    with torch.inference_mode():
        return torch.cat([module(*batch) for batch in batches]).numpy()


@dataclass
class Run(RowScorer):
    """`sample` holds raw rows, as JSON values, that export checks and calibrates with.

    `config` is the full training config, saved also as TOML for the user to edit and train from.
    """

    encoder: Encoder
    network: Network
    sample: list[dict[str, Any]]
    config: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, Any] = field(default_factory=dict)
    sample_is_synthetic: bool = False  # such rows can check a graph, but not calibrate it

    def __post_init__(self) -> None:
        self.network.eval()

    def compute_logits(self, tensors: Tensors) -> NDArray[np.float32]:
        return compute_torch_logits(self.network, tensors)

    @classmethod
    def load(cls, directory: str | Path) -> Self:
        directory = Path(directory)
        record_path = directory / RUN_RECORD_FILE
        if not record_path.is_file():
            raise UserError(f"{directory} is not a run: `ctrserve train` or `import` creates one")
        try:
            record_data = record_path.read_bytes()
            record = _RUN_FORMAT.decode_record(record_data, record_path)
            if record.checksums:
                verify_checksums(directory, record_data, record.checksums)
            else:
                reject_zeroed_files(directory, is_imported="data_sha256" not in record.metrics)
            encoder = Encoder(record.schema, Vocabulary.load(directory))
            network = Network(encoder.layout, record.architecture)
            network.load_state_dict(safetensors.torch.load_file(directory / WEIGHTS_FILE))
            sample = msgspec.json.decode((directory / SAMPLE_FILE).read_bytes())
        except (OSError, ValueError, EOFError, RuntimeError, safetensors.SafetensorError) as error:
            cause = " ".join(str(error).split())[:200]
            raise UserError(f"the run {directory} is damaged: {cause}") from error
        return cls(
            encoder, network, sample, record.config, record.metrics, record.sample_is_synthetic
        )

    def save(self, directory: str | Path) -> None:
        """Write the run to a new directory atomically."""
        record = _RunRecord(
            architecture=self.network.architecture,
            schema=self.encoder.schema,
            config=dict(self.config),
            metrics=dict(self.metrics),
            sample_is_synthetic=self.sample_is_synthetic,
        )
        weights = {name: weight.contiguous() for name, weight in self.network.state_dict().items()}
        with create_directory_atomically(Path(directory)) as staging_directory:
            (staging_directory / SAMPLE_FILE).write_bytes(msgspec.json.encode(self.sample))
            if self.config:
                (staging_directory / _CONFIG_FILE).write_text(
                    tomli_w.dumps(self.config), encoding="utf-8"
                )
            try:
                safetensors.torch.save_file(weights, staging_directory / WEIGHTS_FILE)
            except safetensors.SafetensorError as error:  # such as a full disk
                raise UserError(f"cannot write {directory}: {error}") from None
            # safetensors creates the file with mode 0600.
            shutil.copymode(staging_directory / SAMPLE_FILE, staging_directory / WEIGHTS_FILE)
            self.encoder.vocabulary.save(staging_directory)
            record.checksums = {
                name: compute_file_checksum(staging_directory / name) for name in DATA_FILES
            } | {RUN_RECORD_FILE: CHECKSUM_PLACEHOLDER}
            record_data = insert_checksum(_RUN_FORMAT.encode_record(record))
            (staging_directory / RUN_RECORD_FILE).write_bytes(record_data)
