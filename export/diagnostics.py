"""The diagnostics that a bundle stores for `inspect`."""

import logging
from typing import Any

import msgspec

from ctrserve.export.flops import count_flops_per_row
from ctrserve.models.diagnostics import compute_diagnostics
from ctrserve.models.run import Run

_logger = logging.getLogger(__name__)


def build_bundle_diagnostics(run: Run) -> dict[str, Any] | None:
    """Return None on any error: scoring does not need diagnostics, so the export continues."""
    try:
        flops = count_flops_per_row(run.network, run.encoder.layout)
        tensors = run.encoder.encode_features(run.sample)
        diagnostics = compute_diagnostics(run.network, tensors, flops)
    except Exception as error:
        _logger.warning("the bundle will have no diagnostics for `inspect`: %s", str(error)[:200])
        return None
    fields: dict[str, Any] = msgspec.to_builtins(diagnostics)
    return fields
