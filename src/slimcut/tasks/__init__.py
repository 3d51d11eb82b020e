"""What a model's outputs mean. Nothing outside this package knows what a label is."""

from slimcut.tasks.base import Task
from slimcut.tasks.classify import Classify
from slimcut.tasks.detect import Detect
from slimcut.tasks.multilabel import Multilabel
from slimcut.tasks.regress import Regress
from slimcut.tasks.segment import Segment

__all__ = ["TASKS", "Classify", "Detect", "Multilabel", "Regress", "Segment", "Task"]

TASKS: dict[str, type[Task]] = {each.name: each for each in (Classify, Multilabel, Regress, Segment, Detect, Task)}
