"""Distinct bundles for a model's directory, made from one format 1 bundle without an export."""

import itertools
import shutil
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ctrserve.common.errors import UserError
from ctrserve.runtime.store.bundle import read_manifest, write_manifest
from ctrserve.runtime.store.publishing import publish_version
from ctrserve.runtime.store.route_update import change_route
from ctrserve.runtime.store.stored_model import StoredModel

BUNDLE = Path(__file__).parents[1] / "format-1" / "fp32"
_bundle_indices = itertools.count()


def write_bundle(directory, **fields):
    """Write a bundle with a new digest. Each is `created` before the last, as by a wrong clock."""
    shutil.copytree(BUNDLE, directory, dirs_exist_ok=True)
    created = f"{9999 - next(_bundle_indices)}-01-01"
    write_manifest(directory, replace(read_manifest(directory), created=created, **fields))
    return directory


def export_bundle(model_directory, version=None, **fields):
    """Publish a new bundle as `export` does, and return its number."""
    staging_directory = write_bundle(model_directory / ".new", **fields)
    return int(publish_version(staging_directory, model_directory, version).name)


def damage_bundle(bundle):
    (bundle / "model.weights").write_bytes(bytes((bundle / "model.weights").stat().st_size))


class RandomOperator:
    """Applies actions to random versions, and checks the live version against its own model."""

    ACTIONS = ("export", "hold", "promote", "reject", "pin", "latest", "canary", "delete", "damage")

    def __init__(self, model_directory, rng):
        self.rejected_numbers = set()
        self._directory, self._rng = model_directory, rng
        self._max_number, self._is_pinned = 1, False

    def apply_action(self, action):
        model = StoredModel(self._directory)
        old_live, number = model.find_live_version(), self._rng.choice(list(model.versions)[-4:])
        expected_live = old_live
        if action in ("export", "hold"):
            self._max_number += 1
            assert export_bundle(self._directory, held=action == "hold") == self._max_number
            if action == "export" and not self._is_pinned:
                expected_live = self._max_number
        elif action in ("delete", "damage"):
            # If no version can be live, a running server keeps its copy and a new one cannot start.
            del model.held_by_number[number]
            if model.find_live_version() is not None:
                (shutil.rmtree if action == "delete" else damage_bundle)(
                    model.versions[number].path
                )
        else:
            value = {"latest": True, "canary": (number, 50)}.get(action, number)
            with suppress(UserError):  # the route is then unchanged
                change_route(self._directory, **{action: value})
                if action in ("promote", "pin", "latest"):
                    self._is_pinned = action == "pin"
                    expected_live = None if action == "latest" else number
                elif action == "reject":
                    self.rejected_numbers.add(number)
        live = StoredModel(self._directory).find_live_version()
        if action in ("delete", "damage", "reject") and number == old_live:
            assert live <= old_live
        elif expected_live is not None:
            assert live == expected_live
