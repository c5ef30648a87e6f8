"""Export a custom PyTorch module, given a specification of its features."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ctrserve.common.errors import UserError, get_first_line
from ctrserve.export.checks import check_output_is_logit
from ctrserve.export.feature_description import (
    build_encoder,
    find_max_index_categories,
)
from ctrserve.export.pipeline import SourceGraph, SourceModel, publish_model
from ctrserve.export.precision.accuracy import AccuracyBudget
from ctrserve.export.tracing import convert_module
from ctrserve.export.user_model import load_sample_rows, rewrite_user_graph
from ctrserve.features.layout import Layout
from ctrserve.features.schema import NO_ROW
from ctrserve.models.parity.reference import Check, load_reference
from ctrserve.models.run import compute_torch_logits
from ctrserve.runtime.store.bundle import Precision
from ctrserve.runtime.store.model_store import check_model_directory


class _ModuleAdapter(nn.Module):
    """Calls the module with a dict of tensors by feature name, whose ids index its own tables."""

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        super().__init__()
        self.module, self._layout = module, layout

    def forward(self, ids: Tensor, numbers: Tensor) -> Tensor:
        layout, features = self._layout, {}
        list_names = {feature.name for feature in layout.list_features}
        for name in (feature.name for feature in layout.schema.features):
            if name in layout.number_slots:
                features[name] = numbers[:, layout.number_slots[name]]
                continue
            slot = layout.id_slots[name]
            global_ids = ids[:, slot] if name in list_names else ids[:, slot.start]
            rows = global_ids - layout.table_rows[name].start  # negative for the padding id
            features[name] = torch.maximum(rows, torch.tensor(NO_ROW))
        logits: Tensor = self.module(features)
        return logits.reshape(-1)


def export_module(
    module: nn.Module,
    features: Mapping[str, Mapping[str, Any]],
    sample: str | Path | Sequence[Mapping[str, Any]],
    out: str | Path,
    *,
    check: Check = None,
    label: str | None = None,
    precision: Precision = "fp32",
    valid: str | Path | None = None,
    hold: bool = False,
    version: int | None = None,
    force: bool = False,
    max_auc_drop: float | None = None,
    max_mean_shift: float | None = None,
) -> Path:
    """Publish `module` as the next version of `out` (`STORE/NAME`), and return the bundle's path.

    `module` takes a dict of tensors by feature name and returns one logit per row. It is not
    modified. `sample` is a list or a file of raw rows, for the checks. `check` is raw rows and your
    own probabilities for them, or False to skip that comparison. `force` publishes a version that
    fails the quality gate.
    """
    check_model_directory(Path(out))
    encoder = build_encoder(features, label)
    reference = load_reference(check, encoder)
    try:
        adapter = _ModuleAdapter(copy.deepcopy(module).cpu(), encoder.layout).eval()
    except (RuntimeError, TypeError) as error:
        raise UserError(f"the module cannot be copied: {get_first_line(error)}") from error
    rows = load_sample_rows(sample, encoder)
    rows.append(rows[0] | find_max_index_categories(features))
    compute_logits = partial(compute_torch_logits, adapter)

    def build_graph() -> SourceGraph:
        model = convert_module(adapter, encoder.layout)
        check_output_is_logit(model, compute_logits, encoder, rows)
        graph = rewrite_user_graph(model, encoder, rows, compute_logits)
        return graph._replace(parameter_count=sum(p.numel() for p in adapter.parameters()))

    source = SourceModel(
        model_type="module",
        encoder=encoder,
        sample=rows,
        build_graph=build_graph,
        compute_reference_logits=compute_logits,
        reference=reference,
    )
    budget = AccuracyBudget(max_auc_drop=max_auc_drop, max_mean_shift=max_mean_shift)
    return publish_model(source, Path(out), precision, valid, hold, force, budget, version)
