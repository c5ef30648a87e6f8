"""Device names, and the GPUs visible to a process. This module does not import ONNX Runtime."""

import ctypes
import os
from typing import Literal, get_args

from ctrserve.common.errors import UserError, format_value

Device = Literal["cpu", "cuda"]

VISIBLE_GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"
CUDA_HINT = "CUDA requires an NVIDIA GPU, a driver for CUDA 13, and `pip install '.[cuda]'`"

# ONNX Runtime's wheel has kernels for these, and no PTX from which the driver could compile others.
_COMPUTE_CAPABILITIES = ("7.5", "8.0", "8.6", "8.9", "9.0", "12.0")
_CAPABILITY_MAJOR_ATTRIBUTE, _CAPABILITY_MINOR_ATTRIBUTE = 75, 76


class DeviceError(UserError):
    """The requested device cannot be used."""


def check_device_options(device: Device, cuda_graphs: bool | None) -> None:
    if device not in get_args(Device):
        raise DeviceError(f"the device must be cpu or cuda, got {format_value(device)}")
    if cuda_graphs and device != "cuda":
        raise DeviceError(f"CUDA graphs need the device cuda, got {device}")


def list_visible_gpus() -> list[str]:
    """Return each GPU's identifier for `CUDA_VISIBLE_DEVICES`, without allocating GPU memory."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DeviceError(f"NVIDIA's driver, libcuda.so.1, was not found; {CUDA_HINT}") from None
    gpu_count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(gpu_count))
    if status or not gpu_count.value:
        raise DeviceError(f"NVIDIA's driver finds no GPU (CUDA error {status}); {CUDA_HINT}")
    variable = os.environ.get(VISIBLE_GPUS_VARIABLE)
    identifiers = variable.split(",") if variable else map(str, range(gpu_count.value))
    # The driver ignores the first invalid identifier and all that follow it.
    return [identifier.strip() for identifier in identifiers][: gpu_count.value]


def check_compute_capability() -> None:
    """Raise unless there is a GPU, and ONNX Runtime has kernels for the first visible one."""
    list_visible_gpus()
    driver, name = ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(256)
    gpu, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(gpu), 0)
    driver.cuDeviceGetName(name, len(name), gpu)
    driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR_ATTRIBUTE, gpu)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR_ATTRIBUTE, gpu)
    if (capability := f"{major.value}.{minor.value}") not in _COMPUTE_CAPABILITIES:
        raise DeviceError(
            f"the GPU {name.value.decode()} has compute capability {capability}, and ONNX Runtime"
            f" has kernels only for {', '.join(_COMPUTE_CAPABILITIES)}; select another NVIDIA GPU"
            f" with {VISIBLE_GPUS_VARIABLE}, or use the device cpu"
        )
