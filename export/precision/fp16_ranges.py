"""The magnitudes of a graph's values on calibration rows, and on rows with extreme numbers."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ctrserve.export.graph_editor import get_constant
from ctrserve.export.precision.embeddings import is_fp16_table
from ctrserve.export.precision.matmul import FloatArray
from ctrserve.export.tracing import save_graph
from ctrserve.features.layout import Layout, Tensors
from ctrserve.features.schema import FLOAT32_MAX, Numeric
from ctrserve.runtime.session import Session
from ctrserve.runtime.store.bundle import GRAPH_FILE

# A number without a bound of its own is exact up to the larger of this value and this multiple of
# its calibration maximum.
_MIN_NUMBER_BOUND, _MIN_BOUND_MULTIPLE = 2.0**20, 64
_RANDOM_PROBE_ROWS = 256
_MAX_CALIBRATION_ROWS = 2048
_UNBOUNDED_GROWTH = 4  # of a value's maximum, from the calibration rows to the probe rows


class ValueRange(NamedTuple):
    typical: float  # the upper quartile of the nonzero magnitudes on the calibration rows
    peak: float  # the maximum magnitude with any numbers within their bounds
    is_unbounded: bool  # a larger number would exceed `peak`
    column_means: FloatArray  # of the magnitudes on the calibration rows


def _compute_number_limit(feature: Numeric) -> float:
    """Return the largest magnitude that the encoder can output for `feature`."""
    largest = float(np.log1p(FLOAT32_MAX)) if feature.log else np.inf
    limit = (largest + abs(feature.shift)) / abs(feature.scale)
    return min(limit, max(map(abs, feature.clip))) if feature.clip else limit


def _build_probe_rows(calibration: Tensors, bounds: FloatArray) -> Tensors:
    """Set each number alone to its bound, with either sign, and then all numbers at once."""
    identity = np.eye(len(bounds))
    random_signs = np.random.default_rng(0).choice([-1, 1], (_RANDOM_PROBE_ROWS, len(bounds)))
    signs = np.vstack(
        [identity, -identity, np.ones_like(bounds), -np.ones_like(bounds), random_signs]
    )
    row_indices = np.arange(len(signs)) % len(calibration.ids)
    numbers = np.where(signs, signs * bounds, calibration.numbers[row_indices])
    return Tensors(calibration.ids[row_indices], numbers.astype(np.float32))


def measure_value_ranges(
    model: ir.Model,
    values: Iterable[ir.Value],
    layout: Layout,
    calibration: Tensors,
    temporary_directory: Path,
) -> dict[ir.Value, ValueRange]:
    """Run the graph with `values` as additional outputs. A peak that is not known is infinite."""
    outputs = {f"range_{index}": value for index, value in enumerate(values)}
    if not outputs:
        return {}
    copy = model.clone()
    copied_values = ir.convenience.create_value_mapping(copy.graph)
    for name, value in outputs.items():
        output = ir.val(name, ir.DataType.FLOAT)
        copy.graph.append(ir.node("Identity", [copied_values[value.name or ""]], outputs=[output]))
        copy.graph.outputs.append(output)
    save_graph(copy, temporary_directory)
    session = Session(temporary_directory / GRAPH_FILE, layout)

    calibration = next(calibration.iter_batches(_MAX_CALIBRATION_ROWS))
    limits = np.array([_compute_number_limit(f) for f in layout.embedded_numbers + layout.scalars])
    maxima = np.abs(calibration.numbers).max(0).astype(np.float64)
    bounds = np.minimum(limits, np.maximum(_MIN_NUMBER_BOUND, _MIN_BOUND_MULTIPLE * maxima))
    try:
        probe_arrays = session.compute_outputs(_build_probe_rows(calibration, bounds), [*outputs])
    except Exception:  # a custom module may compute an index from a number
        probe_arrays = [np.array(np.inf)] * len(outputs)
    arrays = session.compute_outputs(calibration, [*outputs])
    ranges = {}
    for value, array, probe_array in zip(outputs.values(), arrays, probe_arrays, strict=True):
        magnitudes = np.abs(array)
        maximum = float(magnitudes.max(initial=0))
        peak = float(np.nanmax(np.abs(probe_array), initial=maximum))
        if (node := value.producer()) is not None and is_fp16_table(node.inputs[0]):
            table = get_constant(node.inputs[0])  # most of its rows are not in these batches
            maximum = peak = float(max(table.max(), -table.min()))
        ranges[value] = ValueRange(
            typical=float(np.quantile(magnitudes[magnitudes > 0], 0.75))
            if magnitudes.any()
            else np.inf,
            peak=peak,
            is_unbounded=bool((bounds < limits).any()) and peak > _UNBOUNDED_GROWTH * maximum,
            column_means=magnitudes.reshape(-1, magnitudes.shape[-1]).mean(0),
        )
    return ranges
