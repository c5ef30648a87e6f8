"""How a peer is set up. Its processes read this from one environment variable."""

import json
import os
from typing import NamedTuple, Self

VARIABLE = "PEER_SETTINGS"


class Settings(NamedTuple):
    model: str  # the directory
    precision: str
    port: int
    tensors: bool  # requests hold ready-made tensors, in place of raw features
    batch_requests: int
    wait_us: int
    workers: int

    @classmethod
    def from_environment(cls) -> Self:
        return cls(*json.loads(os.environ[VARIABLE]))
