"""Mosec with one stage, since a second would only add a hop on the same core."""

from pathlib import Path
from typing import Any

import orjson
from mosec import Server, Worker  # type: ignore[import-not-found]

from benchmarks.peers.glue import Model
from benchmarks.peers.settings import Settings


class Scoring(Worker):  # type: ignore[misc]
    def __init__(self) -> None:
        settings = Settings.from_environment()
        model = Model(Path(settings.model), settings.precision)
        self._score = model.score_tensors if settings.tensors else model.score_json

    def deserialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: Any) -> Any:
        return self._score(data) if self.max_batch_size > 1 else self._score([data])[0]

    def serialize(self, data: Any) -> bytes:
        return orjson.dumps({"scores": data}, option=orjson.OPT_SERIALIZE_NUMPY)


def main() -> None:
    settings = Settings.from_environment()
    server = Server()
    server.append_worker(
        Scoring,
        num=settings.workers,
        max_batch_size=settings.batch_requests,
        max_wait_time=max(1, settings.wait_us // 1000),  # 0 would mean its default of 10 ms
        route="/score",
    )
    server.run()


if __name__ == "__main__":
    main()
