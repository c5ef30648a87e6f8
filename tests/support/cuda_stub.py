"""ONNX Runtime's real CUDA provider, on stub NVIDIA libraries that run no kernels."""

import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from ctrserve.runtime.session import onnxruntime

_SOURCE = Path(__file__).with_suffix(".c")
_PACKAGE_DIRECTORY = Path(onnxruntime.__file__).parent
_PROVIDER = _PACKAGE_DIRECTORY / "capi" / "libonnxruntime_providers_cuda.so"
# The provider resolves these with dlsym, so they are not among its undefined symbols.
_DLSYM_SYMBOLS = """
    cudnnCreateReduceTensorDescriptor cudnnCreateTensorDescriptor cudnnDestroy cudnnReduceTensor
    cudnnDestroyReduceTensorDescriptor cudnnDestroyTensorDescriptor cudnnSetReduceTensorDescriptor
    cudnnSetStream cudnnSetTensorNdDescriptor cudnnDeriveBNTensorDescriptor
    cudnnBatchNormalizationForwardInference
"""


class Call(NamedTuple):
    gpu: str
    thread: str
    name: str
    byte_count: int
    stream: int  # 0 is the null stream


def _run_command(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def build_libraries(directory):
    """Build one library with every function, and an alias of it for each required soname."""
    if not _PROVIDER.exists():
        pytest.skip("onnxruntime-gpu is available only for Linux on x86-64")
    # `preload_dlls` prefers the `nvidia` package beside `onnxruntime`, which PyTorch's CUDA build
    # installs. Imported through this link it has no such sibling, and loads the stubs by soname.
    (directory / "onnxruntime").symlink_to(_PACKAGE_DIRECTORY)
    source = _SOURCE.read_text()
    symbols = re.findall(r" U (_*cu\w+)", _run_command("nm", "-D", _PROVIDER))
    symbols += _DLSYM_SYMBOLS.split()
    source += "".join(f"int {s}() {{ return 0; }}\n" for s in symbols if f" {s}(" not in source)
    (directory / "stub.c").write_text(source)
    (directory / "empty.c").touch()
    stub_library = directory / "libstub.so"
    _run_command("cc", "-shared", "-fPIC", directory / "stub.c", "-o", stub_library)
    sonames = re.findall(r"\[(libcu\S+)\]", _run_command("readelf", "-d", _PROVIDER))
    for soname in [*sonames, "libcudnn.so.9"]:
        linker_args = [f"-Wl,-soname,{soname},--no-as-needed", stub_library]
        _run_command("cc", "-shared", directory / "empty.c", *linker_args, "-o", directory / soname)


class CudaStub:
    """A process started with `env` uses the stub libraries, and logs its calls to `log_path`."""

    def __init__(self, library_directory, log_path, gpus="0"):
        self._log_path = log_path
        log_path.touch()
        python_path = filter(None, [str(library_directory), os.environ.get("PYTHONPATH")])
        self.env = os.environ | {
            "PYTHONPATH": os.pathsep.join(python_path),
            "LD_PRELOAD": " ".join(map(str, library_directory.glob("lib*"))),
            "CUDA_STUB_LOG": str(log_path),
            "CUDA_VISIBLE_DEVICES": gpus,
        }

    def read_calls(self, *names):
        """Return the logged calls that have one of `names`, or all of them without any."""
        records = map(str.split, self._log_path.read_text().splitlines())
        return [
            Call(*record[:3], *map(int, record[3:]))
            for record in records
            if record[2] in names or not names
        ]

    def count_allocated_bytes(self):
        allocated = sum(call.byte_count for call in self.read_calls("allocate"))
        return allocated - sum(call.byte_count for call in self.read_calls("free"))
