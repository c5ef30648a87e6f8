"""The loaded versions of a model and their roles, as a request sees them."""

import random
from dataclasses import dataclass, field

from ctrserve.service.errors import NotFoundError
from ctrserve.service.versions.loaded_version import LoadedVersion


@dataclass(frozen=True)
class ModelSnapshot:
    """An immutable view of a model, replaced atomically so that a request sees one state."""

    name: str
    versions: dict[int, LoadedVersion] = field(default_factory=dict)
    roles: dict[int, str] = field(default_factory=dict)
    live: LoadedVersion | None = None
    canary: LoadedVersion | None = None
    canary_percent: float = 0.0
    shadow: LoadedVersion | None = None

    def select_version(self, number: int | None) -> LoadedVersion:
        if number is not None:
            if number not in self.versions:
                raise NotFoundError(f"version {number} of {self.name} is not loaded")
            return self.versions[number]
        if self.live is None:
            raise NotFoundError(
                f"{self.name} has only held versions; request one by its version number"
            )
        if self.canary is not None and 100 * random.random() < self.canary_percent:
            return self.canary
        return self.live
