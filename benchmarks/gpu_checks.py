"""Each model type on a device against PyTorch, with every type of feature and shared context."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from benchmarks.reference import VARIANTS, build_random_run, build_reference_features
from benchmarks.traffic import Traffic
from ctrserve import Scorer, export_run
from ctrserve.features.base_scorer import compute_probabilities
from ctrserve.features.layout import Tensors
from ctrserve.features.schema import RESERVED_ROWS, CategoryList
from ctrserve.models.architecture import ModelType
from ctrserve.models.run import Run, compute_torch_logits
from ctrserve.runtime.store.bundle import Precision

Modes = Mapping[str, dict[str, Any]]
"""`Scorer`'s keywords for each execution mode, by name."""

MODES: Modes = {
    "default": {"device": "cuda"},
    "no graphs": {"device": "cuda", "cuda_graphs": False},
}
TOLERANCES: dict[Precision, float] = {"fp32": 1e-5, "fp16": 5e-3}  # for a score

_TRAFFIC = Traffic(categorical_count=12, numeric_count=4, values=500)
_DISTINCT_ROWS, _ROWS_PER_REQUEST = 400, 20
_BATCH_ROWS = (1, 2, 17, 200, 512, 1000, 2048, 3000, 8192, 9000)
_HUGE_NUMBER = 1e6
# For the logit of a row with the huge number, as a fraction of the typical one: large terms cancel.
_HUGE_LOGIT_TOLERANCES = {"fp32": 1e-4, "fp16": 0.05}
_POOLINGS: tuple[Literal["max", "mean", "sum"], ...] = ("max", "mean", "sum")


class Check(msgspec.Struct, kw_only=True):
    kind: str
    precision: str
    mode: str
    score_error: float = math.nan
    batch_spread: float = math.nan  # the most that one row's score differs between batches
    huge_logit_error: float = math.nan
    passed: bool = False
    load_error: str = ""  # why the bundle did not load, or was not captured


def _build_run(kind: ModelType) -> Run:
    features = build_reference_features(_TRAFFIC, _TRAFFIC.context_names)
    size = RESERVED_ROWS + _TRAFFIC.values
    features[:3] = [
        CategoryList(name=f.name, context=f.context, size=size, max_length=3, pooling=pooling)
        for f, pooling in zip(features, _POOLINGS, strict=False)
    ]
    features[-1] = replace(features[-1], encoding="embedding")
    return build_random_run(replace(VARIANTS["dcn-v2"], kind=kind), _TRAFFIC, features)


def _generate_batches() -> Iterator[NDArray[np.int64]]:
    """Yield row indices: whole requests, and then with another context in every row."""
    for rows in _BATCH_ROWS:
        yield np.arange(rows) % _DISTINCT_ROWS
        yield np.arange(rows) * (_ROWS_PER_REQUEST + 1) % _DISTINCT_ROWS


def check_model_type(kind: ModelType, modes: Modes, store: Path) -> Iterator[Check]:
    run = _build_run(kind)
    requests = _TRAFFIC.generate_requests(
        _DISTINCT_ROWS // _ROWS_PER_REQUEST, _ROWS_PER_REQUEST, 1, context=True
    )
    rows = [row | request["context"] for request in requests for row in request["rows"]]
    for index, row in enumerate(rows):
        row["C2"] = [other["C2"] for other in rows[index : index + index % 4]]
    ids, numbers = run.encoder.encode_features(rows)
    huge = run.encoder.encode_features([row | {"I2": _HUGE_NUMBER} for row in rows])
    expected, expected_huge = run.score(rows), compute_torch_logits(run.network, huge)
    typical = max(1.0, float(np.median(np.abs(expected_huge))))
    for precision, tolerance in TOLERANCES.items():
        bundle = export_run(run, store / f"{kind}-{precision}", precision=precision)
        for mode, keywords in modes.items():
            try:
                scorer = Scorer(bundle, **keywords)
            except Exception as cause:  # the other checks still tell what is at fault
                yield Check(kind=kind, precision=precision, mode=mode, load_error=str(cause))
                continue
            if mode == "default" and (cause_text := scorer.session.capture_error):
                yield Check(kind=kind, precision=precision, mode=mode, load_error=cause_text)
                continue
            min_scores, max_scores = np.ones(len(rows)), np.zeros(len(rows))
            for row_indices in _generate_batches():
                scores = compute_probabilities(
                    scorer.compute_logits(Tensors(ids[row_indices], numbers[row_indices]))
                )
                np.minimum.at(min_scores, row_indices, scores)
                np.maximum.at(max_scores, row_indices, scores)
            error = float(np.abs([min_scores - expected, max_scores - expected]).max())
            huge_error = float(np.abs(scorer.compute_logits(huge) - expected_huge).max() / typical)
            yield Check(
                kind=kind,
                precision=precision,
                mode=mode,
                score_error=error,
                batch_spread=float((max_scores - min_scores).max()),
                huge_logit_error=huge_error,
                passed=error <= tolerance and huge_error <= _HUGE_LOGIT_TOLERANCES[precision],
            )
