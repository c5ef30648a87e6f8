"""A run as the peers serve it: its baseline export in fp32 and int8, and its feature encodings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
from onnxruntime import quantization

from benchmarks.baseline_model import build_baseline_inputs, export_baseline
from benchmarks.peers.glue import FEATURES_FILE, GRAPH_FILES
from ctrserve.features.encoder import Encoder
from ctrserve.features.schema import Buckets, Feature, Numeric
from ctrserve.models.run import Run


class _CalibrationReader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, run: Run) -> None:
        tensors = run.encoder.encode_features(run.sample)
        self._feeds = [build_baseline_inputs(run.encoder.layout, tensors)]

    def get_next(self) -> Any:
        return self._feeds.pop() if self._feeds else None


def export_for_peers(run: Run, categories: Mapping[str, pa.Array], directory: Path) -> None:
    """Write what `peers.glue.Model` reads. `categories` has the raw values of each vocabulary."""
    export_baseline(run.network, directory / GRAPH_FILES["fp32"])
    # Quantizing every operator is faster than quantizing the matmuls only. Without `reduce_range`,
    # the int8 kernel saturates on a CPU without VNNI.
    quantization.quantize_static(
        directory / GRAPH_FILES["fp32"],
        directory / GRAPH_FILES["int8"],
        _CalibrationReader(run),
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    features = [_describe_feature(run.encoder, f, categories) for f in run.encoder.schema.features]
    (directory / FEATURES_FILE).write_bytes(msgspec.json.encode(features))


def _describe_feature(
    encoder: Encoder, feature: Feature, categories: Mapping[str, pa.Array]
) -> dict[str, Any]:
    layout, fields = encoder.layout, msgspec.to_builtins(feature)
    if isinstance(feature, Numeric):
        return {**fields, "slots": [layout.number_slots[feature.name]]}
    slots = range(layout.id_width)[layout.id_slots[feature.name]]
    if isinstance(feature, Buckets):
        return {**fields, "slots": list(slots)}
    # A run stores only hashes, so each value's row comes from encoding it. The last two
    # values are a missing one and an unknown one.
    values = [*categories[feature.name].to_pylist(), None, "\N{REPLACEMENT CHARACTER}"]
    columns = {column.name: pa.nulls(len(values)) for column in encoder.schema.get_columns()}
    columns[feature.column] = pa.array([value if value is None else str(value) for value in values])
    tensors = encoder.encode_features(pa.table(columns))
    *rows, unknown_row = build_baseline_inputs(layout, tensors)["ids"][:, slots.start].tolist()
    vocabulary = {"values": values[:-1], "rows": rows, "unknown_row": unknown_row}
    return {**fields, "slots": list(slots), **vocabulary}
