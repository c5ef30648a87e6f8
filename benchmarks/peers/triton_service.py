"""Starts the Triton server binary that the nvidia-pytriton wheel carries, in the current directory."""

import os
import shutil
import sysconfig
from pathlib import Path

from benchmarks.peers.settings import Settings

_CONFIG = """
backend: "python"
max_batch_size: {batch_requests}
input {{ name: "body" data_type: TYPE_UINT8 dims: -1 allow_ragged_batch: true }}
output {{ name: "scores" data_type: TYPE_FP32 dims: -1 }}
instance_group {{ kind: KIND_CPU count: {workers} }}
"""
_BATCHING = "dynamic_batching {{ max_queue_delay_microseconds: {wait_us} }}"
# The backend's interpreter ignores PYTHONPATH, and takes its environment from the first Python on PATH.
_MODEL = """
import sys
sys.path.append({checkout!r})
from benchmarks.peers.triton_model import TritonPythonModel
"""


def main() -> None:
    settings = Settings.from_environment()
    packages = Path(sysconfig.get_path("purelib"))
    server_directory = packages / "pytriton" / "tritonserver"
    stub = server_directory / "python_backend_stubs" / sysconfig.get_python_version()
    shutil.copytree(server_directory / "backends", "backends")
    shutil.copytree(stub, "backends/python", dirs_exist_ok=True)

    model = Path("models", "score")
    (model / "1").mkdir(parents=True)
    (model / "1" / "model.py").write_text(_MODEL.format(checkout=os.environ["PYTHONPATH"]))
    config = _CONFIG + (_BATCHING if settings.batch_requests > 1 else "")
    (model / "config.pbtxt").write_text(config.format(**settings._asdict()))

    os.environ.update(
        PATH=f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}",
        LD_LIBRARY_PATH=f"{sysconfig.get_config_var('LIBDIR')}:{packages / 'nvidia_pytriton.libs'}",
    )
    server = str(server_directory / "bin" / "tritonserver")
    options = {
        "model-repository": Path("models").resolve(),
        "backend-directory": Path("backends").resolve(),
        "http-address": "127.0.0.1",
        "http-port": settings.port,
        "http-thread-count": 1,
        "allow-grpc": "false",
        "allow-metrics": "false",
        "log-info": "false",
    }
    os.execv(server, [server, *(f"--{name}={value}" for name, value in options.items())])


if __name__ == "__main__":
    main()
