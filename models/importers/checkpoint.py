"""A state dict whose tensors must all be consumed, by name and shape, for an import to succeed."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ctrserve.common.errors import UserError, truncate_text

_UNUSED_AT_INFERENCE = ".num_batches_tracked"
# DataParallel wraps the model in `module`, and torch.compile wraps any module in `_orig_mod`.
_WRAPPER_PATTERN = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.name = path.name
        self._tensors = {
            _WRAPPER_PATTERN.sub("", name): tensor
            for name, tensor in _load_state_dict(path).items()
            if not name.endswith(_UNUSED_AT_INFERENCE)
        }
        self._unconsumed = dict.fromkeys(self._tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._tensors)

    def count_modules(self, pattern: str) -> int:
        """Count the consecutive indices from 0 for which a name starts with `pattern.format(index)`."""
        module_count = 0
        while self.has_prefix(pattern.format(module_count)):
            module_count += 1
        return module_count

    def get_table_shapes(self, prefix: str) -> dict[str, tuple[int, ...]]:
        """Return the shape of each `<prefix><name>.weight` by name, in state dict order."""
        pattern = re.escape(prefix) + r"([^.]+)\.weight"
        matches = (re.fullmatch(pattern, name) for name in self._tensors)
        return {match[1]: self.get_shape(match[0], None, None) for match in matches if match}

    def get_shape(self, name: str, *sizes: int | None) -> tuple[int, ...]:
        """Return the shape of tensor `name`, which must match `sizes`. None matches any size."""
        if name not in self._tensors:
            raise UserError(f"{self.name} lacks the tensor {truncate_text(name, 120)}")
        shape = tuple(self._tensors[name].shape)
        if len(shape) != len(sizes) or any(
            size not in (None, actual) for size, actual in zip(sizes, shape, strict=True)
        ):
            expected = ", ".join("any" if size is None else str(size) for size in sizes)
            raise UserError(
                f"{self.name}: the tensor {name} has the shape {list(shape)}, but the features and"
                f" settings require [{expected}]"
            )
        return shape

    def take_tensor(self, name: str, *sizes: int | None) -> Tensor:
        """Return tensor `name` as float32 and mark it as consumed. Its shape must match `sizes`."""
        self.get_shape(name, *sizes)
        self._unconsumed.pop(name, None)
        tensor = self._tensors[name]
        if not tensor.is_floating_point() or not tensor.float().isfinite().all():
            raise UserError(
                f"{self.name}: the tensor {name} must contain finite floating-point numbers"
            )
        return tensor.detach().float()

    def require_all_consumed(self) -> None:
        if self._unconsumed:
            first, *others = self._unconsumed
            suffix = f" and {len(others)} more" if others else ""
            raise UserError(
                f"{self.name}: the tensor {truncate_text(first, 120)}{suffix} would be unused;"
                " a feature or setting is not listed, or the model has an unsupported module"
            )


def _load_state_dict(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            payload = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a corrupt file can raise almost any exception type
            if global_match := re.search(r"GLOBAL ([\w.]+)", str(error)):
                raise UserError(
                    f"{path} is rejected: loading it would execute {truncate_text(global_match[1])}."
                    " If it is a pickled model, save only its weights:"
                    " torch.save(model.state_dict(), PATH)"
                ) from None
            raise UserError(
                f"{path} is corrupt, or was not written by torch.save(model.state_dict(), PATH)"
            ) from error
    # A training loop's checkpoint nests the state dict next to the optimizer state and the epoch.
    candidates = [payload, *payload.values()] if isinstance(payload, dict) else []
    state_dicts: list[dict[str, Tensor]] = [
        candidate for candidate in candidates if _is_state_dict(candidate)
    ]
    if len(state_dicts) != 1:
        raise UserError(
            f"{path} must contain one state dict, found {len(state_dicts)}; save it with"
            " torch.save(model.state_dict(), PATH)"
        )
    return state_dicts[0]


def _is_state_dict(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and bool(value)
        and all(isinstance(name, str) for name in value)
        and all(
            isinstance(tensor, Tensor) and tensor.layout == torch.strided
            for tensor in value.values()
        )
    )
