"""What resume/run.json holds. A table's keys are those of stages, such as `cut_1`."""

from typing import Any

from msgspec import Struct

from slimcut.result import Details, Scores
from slimcut.workflow.speeds import Speeds

VERSION = 5


class Allotment(Struct, frozen=True):
    end: float | None  # in the command's seconds; None runs the epochs
    images: float  # that training will see


class Made(Struct, frozen=True):
    """What a step says of its model."""

    details: Details
    val_score: float | None  # None leaves scoring to the runner
    warnings: list[str]
    plan: dict[str, Any] | None = None  # of a cut
    load: float = 0  # on the budget, if it may still be over it


class Record(Struct):
    format_version: int = VERSION
    settings: dict[str, Any] = {}  # by which a later command is known to be the same
    seconds: float = 0
    files: list[str] = []  # the stages' models; any other file in the folder is the user's
    inherited: dict[str, dict[str, Any]] = {}  # the defaults that it was begun under, where those have changed since
    head_images: int | None = None
    speeds: Speeds | None = None
    allotments: dict[str, Allotment] = {}
    finished: dict[str, tuple[str, Made]] = {}  # with the model's file
    reported: dict[str, float] = {}  # the scores of those models
    scores: dict[str, tuple[Scores, list[int]]] = {}  # of exported files, with the images of each class
    late: dict[str, bool] = {}
