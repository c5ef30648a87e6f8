"""Generate an `import.toml` from a checkpoint, with placeholders for values that it does not record."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ctrserve.common.errors import UserError, truncate_text
from ctrserve.models.importers import deepctr, rechub
from ctrserve.models.importers.checkpoint import Checkpoint
from ctrserve.models.importers.config import PLACEHOLDER
from ctrserve.models.importers.safe_pickle import PickledObject, read_pickle

_CHECKPOINT_SUFFIXES = (
    ".h5",
    ".pth",
    ".pt",
    ".ckpt",
    ".model",
    ".bin",
    ".pkl",
)  # most likely first
_QUOTED_PLACEHOLDER = f'"{PLACEHOLDER}"'

_CATEGORICAL_TEMPLATE = """
# The tables as saved, rows x width: {shapes}
# Keep the order of the feature list that the model was built with. Split the block where features
# differ in preprocessing, and add any feature that shares a table, with table = "ITS NAME".
[[features]]
type = "categorical"
names = {names}
vocabulary = "???"  # "FILE:KEY/{{name}}": a LabelEncoder, a list, or a dict from value to id
fill = "???"        # the replacement for missing values before encoding; delete the line if none
unknown = "???"     # for unknown categories: the table's "mean", "zeros", the "missing" row, or an id
# first_id = 1      # if ids start above 0

# Move each list feature from the block above into a block like this:
# [[features]]
# type = "list"
# names = ["???"]
# vocabulary = "???"
# unknown = "???"
# separator = "???"
# max_length = "???"
# keep = "???"      # of a long list, the "first" or the "last" items
# pooling = "???"   # "mean", "sum" or "max"
# mask = "???"      # pooling excludes the "padding-id" (0), items beyond the "length", or "none"

# Likewise for a numeric feature that was bucketized before encoding:
# [[features]]
# type = "buckets"
# names = ["???"]
# columns = ["???"] # the request column for each name
# rule = "???"      # "rechub-log-square", "fuxictr-log-square", or boundaries such as [1, 10, 100]
# vocabulary = "???"
# fill = "???"
# unknown = "???"
"""
_NUMERIC_TEMPLATE = """
# The model reads {count} more inputs: numeric features, unless features share a table.
[[features]]
type = "numeric"
names = {names}  # in the order of the feature list
fill = "???"        # the replacement for missing values before scaling
scaler = "???"      # "FILE:KEY", {{ shift = 0.0, scale = 1.0 }}, or "none"
"""


def generate_template(library: str, directory: Path) -> str:
    checkpoint, *others = _load_checkpoints(directory)
    tables = checkpoint.get_table_shapes(
        deepctr.TABLE_PREFIX if library == "deepctr" else rechub.TABLE_PREFIX
    )
    width = _infer_input_width(checkpoint)
    if not checkpoint.has_prefix("out.bias" if library == "deepctr" else "linear.fc.") or not width:
        raise UserError(f"{checkpoint.name} is not a DCN or xDeepFM from {library}")

    lines = [f"# Replace each {_QUOTED_PLACEHOLDER}, then run the import again with --check."]
    if others:
        names = _format_toml([candidate.name for candidate in (checkpoint, *others)])
        lines.append(
            f"checkpoint = {_QUOTED_PLACEHOLDER}  # one of {names}; this template describes the first"
        )
    else:
        lines.append(f"checkpoint = {_format_toml(checkpoint.name)}")
    if any(checkpoint.has_prefix(f"{name}.") for name in ("dnn", *rechub.MLP_NAMES)):
        lines.append(
            f'activation = {_QUOTED_PLACEHOLDER}  # of the MLP; the library\'s default is "relu"'
        )
    if checkpoint.has_prefix("cin."):
        lines.append(f'cin_activation = {_QUOTED_PLACEHOLDER}  # the library\'s default is "relu"')
    linear_tables = checkpoint.get_table_shapes(deepctr.LINEAR_TABLE_PREFIX)
    if library == "deepctr" and linear_tables.keys() != tables.keys():
        lines.append(
            f"linear_features = {_format_toml(list(linear_tables))}  # add the numeric features"
        )
        lines.append(f"dnn_features = {_format_toml(list(tables))}  # add the numeric features")
    lines += [f"# Found: {description}" for description in _describe_pickles(directory)]

    text = "\n".join(lines) + "\n"
    if all_tables := tables | {
        name: shape for name, shape in linear_tables.items() if name not in tables
    }:
        shapes = ", ".join(
            f"{_format_toml(name)} {row_count}x{dim}"
            for name, (row_count, dim) in all_tables.items()
        )
        text += _CATEGORICAL_TEMPLATE.format(shapes=shapes, names=_format_toml(list(all_tables)))
    if (numeric_count := width - sum(dim for _, dim in tables.values())) > 0:
        text += _NUMERIC_TEMPLATE.format(
            count=numeric_count, names=_format_toml([PLACEHOLDER] * numeric_count)
        )
    return text


def _format_toml(value: str | list[str]) -> str:
    return json.dumps(value, ensure_ascii=False)  # JSON strings and lists are valid TOML


def _load_checkpoints(directory: Path) -> list[Checkpoint]:
    checkpoints, errors = [], []
    for path in (
        path for suffix in _CHECKPOINT_SUFFIXES for path in sorted(directory.glob(f"*{suffix}"))
    ):
        try:
            checkpoints.append(Checkpoint(path))
        except UserError as error:
            errors.append(error)
    if checkpoints:
        return checkpoints
    hint = 'save one with torch.save(model.state_dict(), "model.pth")'
    raise errors[0] if errors else UserError(f"{directory} contains no checkpoint; {hint}")


def _infer_input_width(checkpoint: Checkpoint) -> int | None:
    """Return the width of x0, from the first layer found that takes it as input."""
    input_layers = ["dnn.linears.0", "cn.w.0", "crossnet.w.0", "crossnet.gating.0"]
    for name in (f"{layer}.weight" for layer in input_layers):
        if name in checkpoint:
            return checkpoint.get_shape(name, None, None)[1]
    if "cin_linear.weight" not in checkpoint:
        return None
    numeric_weight_name = (
        "linear_model.weight"  # an xDeepFM with no MLP reads numeric features only here
    )
    embedded_width = sum(
        dim for _, dim in checkpoint.get_table_shapes(deepctr.TABLE_PREFIX).values()
    )
    return embedded_width + (
        checkpoint.get_shape(numeric_weight_name, None, 1)[0]
        if numeric_weight_name in checkpoint
        else 0
    )


def _describe_pickles(directory: Path) -> Iterator[str]:
    """Yield the contents of the directory's pickles as `FILE:KEY` references for `import.toml`."""
    for path in sorted(directory.glob("*.pkl")):
        try:
            payload = read_pickle(path)
        except UserError:
            yield f"{_format_toml(path.name)} (not a supported encoder pickle)"
            continue
        entries = payload.items() if isinstance(payload, dict) else [("", payload)]
        for key, value in list(entries)[:50]:
            reference = f"{path.name}:{key}".removesuffix(":")
            first_value = next(iter(value.values()), None) if isinstance(value, dict) else None
            if isinstance(first_value, PickledObject | dict | list):
                reference, value = reference + "/{name}", first_value
            yield f"{_format_toml(reference)} ({_describe_value(value)})"


def _describe_value(value: Any) -> str:
    if isinstance(value, PickledObject):
        return _format_toml(truncate_text(value.class_name)).strip('"')
    if isinstance(value, dict | list):
        return f"{len(value)} entries"
    return str(value) if isinstance(value, int | float) else type(value).__name__
