"""Choose the session for a device: the CPU, a GPU in this process, or a GPU's device process."""

from pathlib import Path

from ctrserve.features.layout import Layout
from ctrserve.runtime.devices import Device, check_device_options
from ctrserve.runtime.gpu import cuda, remote_session
from ctrserve.runtime.gpu.loader_thread import LOADER_THREAD
from ctrserve.runtime.gpu.padded_session import PaddedSession
from ctrserve.runtime.session import Session


def open_session(
    graph_path: Path, layout: Layout, device: Device, threads: int, cuda_graphs: bool | None
) -> Session:
    """On CUDA, graphs are captured unless `cuda_graphs` is False or the model does not allow it."""
    check_device_options(device, cuda_graphs)
    if device == "cpu":
        return Session(graph_path, layout, threads)
    if remote_session.device_socket is not None:
        return remote_session.RemoteSession(graph_path.parent, remote_session.device_socket)
    return PaddedSession(graph_path, layout, cuda_graphs is not False)


def start_device(device: Device, cuda_graphs: bool | None = None) -> None:
    """Raise `DeviceError` if this process runs `device` itself, and cannot create a session on it."""
    check_device_options(device, cuda_graphs)
    if device == "cuda" and remote_session.device_socket is None:
        LOADER_THREAD.start()
        LOADER_THREAD.call_function(cuda.check_gpu)
