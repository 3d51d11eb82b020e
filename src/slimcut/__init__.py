"""Make a vision model smaller and faster by removing channels, heads and blocks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from slimcut.errors import ExportError, NothingCutError, SlimcutError, UnreachableBudgetError

if TYPE_CHECKING:
    from slimcut.api import create_model, export_onnx, measure, prune, save
    from slimcut.deploy.store import load
    from slimcut.graph.rules import register_rule
    from slimcut.metric import Metric
    from slimcut.pruning.verify.analysis import analyze
    from slimcut.slimmer import Slimmer
    from slimcut.tasks import Task
    from slimcut.yolo_training import yolo_trainer

__all__ = [
    "ExportError",
    "Metric",
    "NothingCutError",
    "SlimcutError",
    "Slimmer",
    "Task",
    "UnreachableBudgetError",
    "analyze",
    "create_model",
    "export_onnx",
    "load",
    "measure",
    "prune",
    "register_rule",
    "save",
    "yolo_trainer",
]

# Imported on first use, so that `slimcut --help` does not wait for torch.
_HOMES = {
    "Metric": "metric",
    "Slimmer": "slimmer",
    "Task": "tasks",
    "register_rule": "graph.rules",
    "analyze": "pruning.verify.analysis",
    **dict.fromkeys(("create_model", "export_onnx", "measure", "prune", "save"), "api"),
    "load": "deploy.store",
    "yolo_trainer": "yolo_training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'slimcut' has no attribute {name!r}")
    return getattr(import_module(f"slimcut.{_HOMES[name]}"), name)
