"""The usual hand-made service: a FastAPI route, pydantic rows, and ONNX Runtime in a thread."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel, create_model

from benchmarks.peers.glue import Model
from benchmarks.peers.settings import Settings


class ScoreResponse(BaseModel):
    scores: list[float]


def create_app(model: Model) -> FastAPI:
    fields: dict[str, Any] = dict.fromkeys(model.categorical, str | None)
    fields |= dict.fromkeys(model.numeric, float | None)
    context: Any = create_model("Context", **{name: fields.pop(name) for name in model.context})
    row = create_model("Row", **fields)
    body = create_model("Body", rows=list[row], context=(context | None, None))  # type: ignore[valid-type]
    thread = ThreadPoolExecutor(1)
    app = FastAPI(telemetry={"tracing": False, "metrics": False, "logs": False})

    @app.post("/score")
    async def score(request: body) -> ScoreResponse:  # type: ignore[valid-type]
        payload = vars(request)
        shared = payload["context"] and vars(payload["context"])
        inputs = model.encode([{"rows": list(map(vars, payload["rows"])), "context": shared}])
        scores = await asyncio.get_running_loop().run_in_executor(thread, model.run, *inputs)
        return ScoreResponse(scores=scores.tolist())

    return app


if __name__ == "__main__":
    settings = Settings.from_environment()
    uvicorn.run(
        create_app(Model(Path(settings.model))),
        host="127.0.0.1",
        port=settings.port,
        loop="uvloop",
        http="httptools",
        access_log=False,
        proxy_headers=False,
    )
