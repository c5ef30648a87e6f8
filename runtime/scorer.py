"""A bundle running on ONNX Runtime."""

from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ctrserve.features.base_scorer import RowScorer
from ctrserve.features.encoder import Encoder
from ctrserve.features.layout import Tensors
from ctrserve.features.vocabulary import Vocabulary
from ctrserve.runtime.devices import Device
from ctrserve.runtime.gpu.padded_session import PaddedSession
from ctrserve.runtime.session_factory import open_session
from ctrserve.runtime.store.bundle import (
    GRAPH_FILE,
    BundleError,
    read_manifest,
)
from ctrserve.runtime.store.sample import LOGIT_RANGE, read_sample
from ctrserve.runtime.store.snapshot import create_snapshot
from ctrserve.runtime.store.stored_model import find_bundle

# Maximum and mean difference from the stored logits, relative where a logit's magnitude exceeds 1.
# Processors round differently, and at low precision one different rounding has a measurable effect.
_TOLERANCES = {"fp32": (1e-4, 4e-5), "fp16": (4e-2, 4e-3), "int8": (0.25, 4e-3)}


class Scorer(RowScorer):
    """Scores raw rows with a bundle, or with the live version of `STORE/NAME`.

    Loading checks the bundle's checksums and its sample logits. Threads may share a scorer.
    `ignore` lists names that rows may contain although the model does not use them.
    `verified_copy` means that `bundle` is already a private copy from `copy_and_verify_bundle`.
    """

    def __init__(
        self,
        bundle: str | Path,
        *,
        device: Device = "cpu",
        cuda_graphs: bool | None = None,
        threads: int = 1,
        ignore: Iterable[str] = (),
        verified_copy: bool = False,
    ) -> None:
        self.path = find_bundle(bundle)
        self.device = device
        with nullcontext(self.path) if verified_copy else create_snapshot(self.path) as directory:
            self.manifest = read_manifest(directory)
            if device == "cuda" and self.manifest.precision == "int8":
                raise BundleError(
                    f"{self.path} is int8, whose operations have no CUDA kernels and would run on"
                    " the CPU; export it in fp32 or fp16"
                )
            self.encoder = Encoder(self.manifest.schema, Vocabulary.load(directory), ignore)
            self.session = open_session(
                directory / GRAPH_FILE, self.encoder.layout, device, threads, cuda_graphs
            )
            self.sample = read_sample(directory)
        self.sample_tensors = self._encode_sample()
        if isinstance(self.session, PaddedSession):
            self._check_each_shape(self.session)
        self._check_logits(
            self.compute_logits(self.sample_tensors), np.array(self.sample.logits), ""
        )

    def compute_logits(self, tensors: Tensors) -> NDArray[np.float32]:
        return self.session.run(tensors)

    def _encode_sample(self) -> Tensors:
        """Encode the sample, and check that its raw rows parse as they did at export."""
        row_values = self.encoder.parser.parse_features(self.sample.rows)
        if self.sample.row_values not in (None, row_values.tolist()):
            raise BundleError(
                f"{self.path} parses its sample rows differently than at export, so it cannot be"
                " trusted on this machine"
            )
        lookup_values = np.array(self.sample.lookup_values, np.int64)
        return self.encoder.resolve_values(
            np.concatenate([row_values, lookup_values.reshape(-1, row_values.shape[1])])
        )

    def _check_each_shape(self, session: PaddedSession) -> None:
        """Score sample rows in each shape twice.

        The rows shift between the passes, to detect a replay that reads or writes nothing.
        Without CUDA graphs, running the largest shape first lets the others reuse its memory.
        """
        ids, numbers = self.sample_tensors
        expected_logits = np.array(self.sample.logits)
        for shift in (0, 1):
            for shape in reversed(session.shapes):
                row_indices = (
                    np.arange(shape.row_count) * shape.group_count // shape.row_count - shift
                ) % len(expected_logits)
                logits = session.run(Tensors(ids[row_indices], numbers[row_indices]), shape)
                error_context = f" in a batch of {shape.row_count:,} on {self.device}"
                self._check_logits(logits, expected_logits[row_indices], error_context)

    def _check_logits(
        self, logits: NDArray[np.float32], expected_logits: NDArray[np.float64], error_context: str
    ) -> None:
        expected_logits = expected_logits.clip(*LOGIT_RANGE)
        errors = np.abs(logits.clip(*LOGIT_RANGE) - expected_logits)
        relative_errors = errors / np.maximum(1, np.abs(expected_logits))
        max_tolerance, mean_tolerance = _TOLERANCES[self.manifest.precision]
        if not (
            relative_errors.max() <= max_tolerance and relative_errors.mean() <= mean_tolerance
        ):
            raise BundleError(
                f"{self.path} scores its sample rows{error_context} with an error of up to"
                f" {errors.max():.2g} from the logits stored at export, so it cannot be"
                " trusted on this machine"
            )
