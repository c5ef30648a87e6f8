"""A model's cost, measured latency and diagnostics, collected from its bundle."""

from pathlib import Path
from typing import Any

import msgspec

from ctrserve.common.filesystem import RUN_RECORD_FILE, create_temporary_directory
from ctrserve.export.latency import build_request_tensors, measure_latencies_ms
from ctrserve.reporting.diagnostics_schema import Diagnostics, Gate, Pairs, Spectrum
from ctrserve.runtime.scorer import Scorer
from ctrserve.runtime.store.bundle import DATA_FILES
from ctrserve.runtime.store.model_store import MANIFEST_FILE

BATCH_SIZES = (1, 10, 50, 200, 1000)
_TIMING_SECONDS = 1.0


class Latency(msgspec.Struct, kw_only=True):
    rows: int
    ms: float
    one_context_ms: float | None  # with one context for all rows; None without context features


class Report(msgspec.Struct, kw_only=True):
    """The fields from `architecture` on are empty for a bundle that has no diagnostics."""

    path: str
    kind: str
    precision: str
    features: int
    parameters: int
    flops_per_row: int  # as served
    weight_bytes: int
    bundle_bytes: int
    latency: list[Latency]
    fp32_flops: dict[str, Any] | None  # in fp16 and int8: the `fraction` and its `reasons`
    architecture: dict[str, Any] | None = None
    trained_flops_per_row: int | None = None
    parameters_by_part: dict[str, int] = {}
    cross_matrices: list[Spectrum] = []
    pairs: Pairs | None = None
    gates: list[Gate] = []
    collapsed: bool = False  # any of the gates


def inspect_model(path: str | Path) -> Report:
    """Inspect a bundle, the latest version in `STORE/NAME`, or the fp32 export of a run."""
    path = Path(path)
    if not (path / RUN_RECORD_FILE).is_file():
        scorer = Scorer(path)
        return _build_report(scorer, scorer.path)
    from ctrserve.export.pipeline import export_run

    with create_temporary_directory() as store:
        return _build_report(Scorer(export_run(path, store / "model"), verified_copy=True), path)


def _build_report(scorer: Scorer, display_path: Path) -> Report:
    manifest = scorer.manifest
    diagnostic_fields: dict[str, Any] = {}
    if manifest.diagnostics is not None:
        diagnostics = msgspec.convert(manifest.diagnostics, Diagnostics)
        diagnostic_fields = msgspec.structs.asdict(diagnostics)
        diagnostic_fields["collapsed"] = any(gate.collapsed for gate in diagnostics.gates)
    return Report(
        path=str(display_path).encode(errors="replace").decode(),
        kind=manifest.kind,
        precision=manifest.precision,
        features=len(manifest.schema.features),
        parameters=manifest.cost.parameters,
        flops_per_row=manifest.cost.flops_per_row,
        weight_bytes=manifest.cost.weight_bytes,
        bundle_bytes=sum(
            (scorer.path / name).stat().st_size for name in (MANIFEST_FILE, *DATA_FILES)
        ),
        latency=_measure_latency(scorer),
        fp32_flops=manifest.checks.get("precision", {}).get("fp32_flops"),
        **diagnostic_fields,
    )


def _measure_latency(scorer: Scorer) -> list[Latency]:
    layout = scorer.encoder.layout
    tensors = scorer.sample_tensors
    has_context = any(feature.context for feature in layout.schema.features)
    keys = [
        (row_count, one_context)
        for row_count in BATCH_SIZES
        for one_context in {False, has_context}
    ]
    cases = [
        (scorer.session, build_request_tensors(layout, tensors, row_count, one_context=one_context))
        for row_count, one_context in keys
    ]
    latencies_ms = dict(zip(keys, measure_latencies_ms(cases, _TIMING_SECONDS), strict=True))
    return [
        Latency(
            rows=row_count,
            ms=latencies_ms[row_count, False],
            one_context_ms=latencies_ms.get((row_count, True)),
        )
        for row_count in BATCH_SIZES
    ]
