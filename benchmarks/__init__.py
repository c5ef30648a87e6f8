"""Timings of ctrserve, alone and beside other servers. Run one as `python -m benchmarks.NAME`."""

import os
from pathlib import Path

CHECKOUT = Path(__file__).parent.parent

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when ONNX Runtime loads, here and in the servers
