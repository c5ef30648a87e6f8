"""Click-through-rate inference: raw features in, the trained model's scores out.

Names load on first use, so that a server never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ctrserve import openmp

if TYPE_CHECKING:
    from ctrserve.common.errors import FeatureError as FeatureError
    from ctrserve.common.errors import UserError as UserError
    from ctrserve.data.files.source import DataSource as DataSource
    from ctrserve.export.compression.search import shrink_run as shrink_run
    from ctrserve.export.custom_module import export_module as export_module
    from ctrserve.export.onnx_files.pipeline import export_onnx as export_onnx
    from ctrserve.export.pipeline import export_run as export_run
    from ctrserve.loadtest.runner import run_loadtest as run_loadtest
    from ctrserve.models.importers.pipeline import import_checkpoint as import_checkpoint
    from ctrserve.models.training.pipeline import train as train
    from ctrserve.runtime.scorer import Scorer as Scorer
    from ctrserve.service.http.app import create_app as create_app

_MODULE_BY_NAME = {
    "DataSource": "data.files.source",
    "FeatureError": "common.errors",
    "Scorer": "runtime.scorer",
    "UserError": "common.errors",
    "create_app": "service.http.app",
    "export_module": "export.custom_module",
    "export_onnx": "export.onnx_files.pipeline",
    "run_loadtest": "loadtest.runner",
    "shrink_run": "export.compression.search",
    "train": "models.training.pipeline",
    "export_run": "export.pipeline",
    "import_checkpoint": "models.importers.pipeline",
}
__all__ = sorted(_MODULE_BY_NAME)

openmp.set_defaults()


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'ctrserve' has no attribute {name!r}")
    return getattr(import_module(f"ctrserve.{_MODULE_BY_NAME[name]}"), name)
