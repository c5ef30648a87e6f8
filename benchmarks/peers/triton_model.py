"""The model for Triton's Python backend. A request is one tensor: the bytes of its body."""

from pathlib import Path
from typing import Any

import triton_python_backend_utils as backend  # type: ignore[import-not-found]

from benchmarks.peers.glue import Model
from benchmarks.peers.settings import Settings


class TritonPythonModel:
    def initialize(self, _arguments: dict[str, str]) -> None:
        settings = Settings.from_environment()
        model = Model(Path(settings.model), settings.precision)
        self._score = model.score_tensors if settings.tensors else model.score_json

    def execute(self, requests: list[Any]) -> list[Any]:
        bodies = [request.inputs()[0].as_numpy()[0].data for request in requests]
        return [
            backend.InferenceResponse([backend.Tensor("scores", scores[None])])
            for scores in self._score(bodies)
        ]
