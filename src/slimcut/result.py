"""What a command found, as typed values and as result.json. See docs/formats.md."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType

from slimcut.metric import ACCURACY, Metric

# A classifier's result has each of these under both names, and is read by the second.
_ACCURACY_KEYS = {
    key: key.replace("score", "accuracy")
    for key in ("score", "val_score", "train_score", "fp32_score", "val_score_right_after_cut", "val_score_recovered")
}

EXAMPLE_SIDE = 320  # pixels, at most

Kind = Literal["train", "cut", "finetune", "trim"]


class Epoch(Struct, frozen=True, kw_only=True):
    epoch: float
    loss: float
    train_score: float | None  # None for a metric that a single batch says little about
    val_score: float
    params: int | None = None
    near_zero: float  # the share of |gamma| under 0.01
    lr: float
    l1: float
    seconds: float
    advice: str | None
    gammas: list[int] = []  # their histogram
    unflipped: list[int] = []  # the classes that "auto" has kept from being mirrored
    unshifted: list[int] = []
    undistorted: list[int] = []


class Way(Struct, frozen=True):
    """What one way of cutting has saved. They count in the order resolution, depth, channels."""

    way: str
    what: str
    params: int
    macs: int


class Mix(Struct, frozen=True):
    """A mix of ways that was really cut. Channels make up what each one lacks of the budget."""

    mix: str
    harm: float  # how far it moves the outputs, on images that it was not refitted on
    chosen: bool


class Details(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a model was made: by training, by a cut, or in a sweep by both."""

    epochs: list[Epoch] = []
    batch_size: int | None = None
    distilled: bool | None = None
    kept: bool | None = None  # None if the stage could not be dropped
    criterion: str | None = None
    recovery: str | None = None
    seconds: float | None = None
    widths: dict[str, tuple[int, int]] = {}
    channels_removed: int | float | None = None
    val_score_right_after_cut: float | None = None
    blocks: list[str] = []  # that were removed
    ways: list[Way] = []
    mixes: list[Mix] = []


class StageResult(Details, frozen=True, kw_only=True):
    name: str
    kind: Kind
    file: str | None
    params: int
    score: float
    val_score: float
    plan: str | None = None


class Scores(Details, frozen=True, kw_only=True):
    score: float
    score_error: float | None = None  # one standard error
    val_score: float | None = None
    fp32_score: float | None = None
    by_class: list[float | None] = []
    breakdown: dict[str, float | None] = {}  # other figures in the metric's unit
    right_by_class: list[int] = []  # of a classifier
    near_chance: bool = False


class Figures(Scores, frozen=True, kw_only=True):
    """Of one model. A command that writes no ONNX file measures only the first few."""

    params: int
    macs: int
    bytes: int
    latency_ms: float
    image_size: int | tuple[int, int] | None = None
    trained: bool | None = None  # said of `before` alone
    sparsified: bool | None = None
    safetensors_bytes: int | None = None
    onnx_bytes: int | None = None
    latency_quartiles_ms: tuple[float, float] | None = None
    torch_latency_ms: float | None = None
    onnx_latency_ms: float | None = None
    runtime_latency_ms: float | None = None
    predicted_latency_ms: float | None = None
    distilled_steps: int | None = None  # that its int8 file has had
    precision: str | None = None
    kept_in_float: dict[str, str] | None = None
    gammas: list[int] = []
    masks: dict[str, str] = {}
    # In a sweep:
    level: int | float | None = None
    params_removed: float | None = None
    points_lost: float | None = None
    compression: float | None = None
    limit: float | None = None
    val_score_recovered: float | None = None
    files: list[str] = []


class Latency(Struct, frozen=True, omit_defaults=True):
    runtime: str
    batch: int
    threads: int
    predicted_for: str | None = None  # the device of a profile, if the figures come from that


class Trial(Struct, frozen=True):
    params: int
    fine_tuned: bool
    drop: float
    bound: float
    class_given_up: str | None = None


class DropSearch(Struct, frozen=True):
    points: float
    images: int
    trials: list[Trial]
    drop: float
    bound: float


class Check(Struct, frozen=True):
    check: str
    passed: bool | None  # None if its level was not run


class ClassCount(Struct, frozen=True):
    name: str
    images: int


class Result(Struct, frozen=True, kw_only=True, omit_defaults=True):
    met: bool
    failure: str | None
    verdict: str | None = None
    files: list[str]
    metric: str
    metric_unit: str
    higher_is_better: bool
    before: Figures
    after: Figures | None = None
    split: str
    images: int
    seconds: float
    warnings: list[str]
    stages: list[StageResult]
    budget: dict[str, int | float] | None = None
    latency: Latency | None = None
    max_drop: DropSearch | None = None
    pins: list[str] | None = None
    classes: list[ClassCount] = []
    gamma_edges: list[float] = []
    # In a sweep:
    levels: list[Figures] = []
    levels_of: str | None = None
    checks: list[Check] = []
    accepted: bool | UnsetType | None = UNSET
    scoring_seconds: float | None = None


def metric_of(figures: Any) -> Metric:
    return Metric(figures.metric, figures.metric_unit, figures.higher_is_better)


def metric_keys(metric: Metric) -> dict[str, Any]:
    return {"metric": metric.name, "metric_unit": metric.unit, "higher_is_better": metric.higher_is_better}


class Evaluated(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What `eval` and `export` say of one model."""

    bytes: int
    params: int | None = None
    macs: int | None = None
    file: str | None = None
    files: list[str] = []
    precision: str | None = None
    kept_in_float: dict[str, str] | None = None
    metric: str | None = None
    metric_unit: str | None = None
    higher_is_better: bool | None = None
    score: float | None = None
    fp32_score: float | None = None
    by_class: dict[str, float | None] = {}
    breakdown: dict[str, float | None] = {}
    latency_ms: float | None = None
    latency_quartiles_ms: tuple[float, float] | None = None
    latency: Latency | None = None
    runtime: str | None = None
    split: str | None = None
    images: int | None = None


def _scored(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The objects that may hold scores. Others have the user's layer names for keys."""
    yield record
    for key in ("before", "after", "levels", "stages", "epochs"):
        inner = record.get(key) or []
        for each in inner if isinstance(inner, list) else [inner]:
            yield from _scored(each)


def as_json(result: object) -> Any:
    record = msgspec.to_builtins(result)
    for each in _scored(record) if record.get("metric") == ACCURACY.name else ():
        each |= {theirs: each[ours] for ours, theirs in _ACCURACY_KEYS.items() if ours in each}
    return record


def read_accuracies(record: dict[str, Any]) -> dict[str, Any]:
    """In place: a classifier's scores, from the keys that it has always had."""
    for each in _scored(record):
        each |= {ours: each.pop(theirs) for ours, theirs in _ACCURACY_KEYS.items() if theirs in each}
    return record


def kind_by_name(name: str) -> Kind:
    """For a stage that was stored without its kind."""
    if name in ("sparse training", "slimming"):
        return "train"
    return "finetune" if "fine-tune" in name else "trim" if name.startswith("trim") else "cut"


def read_result(record: dict[str, Any]) -> Result:
    record = read_accuracies(metric_keys(ACCURACY) | record)
    for stage in record["stages"]:
        stage.setdefault("kind", kind_by_name(stage["name"]))
    for each in (each for each in _scored(record) if each.get("right_by_class")):
        pairs = zip(each["right_by_class"], record["classes"], strict=True)
        each["by_class"] = [right / row["images"] if row["images"] else None for right, row in pairs]
    return msgspec.convert(record, Result)


class Example(Struct, frozen=True):
    name: str
    pictures: list[bytes | None]  # as PNG: the model's input, the truth, and the outputs before and after


class Examples(Struct, frozen=True):
    """examples.json."""

    examples: list[Example]
    colours: list[str]  # of each class


class Setup(Struct, frozen=True, kw_only=True):
    """config.json."""

    command: str
    arguments: Sequence[str] = ()
    model: dict[str, Any]
    data: str
    seed: int
    device: str
    processes: int = 1
    threads: int | None = None
    preprocessing: dict[str, Any] = {}
    calibration: int | None = None
    recipe: dict[str, Any]
    versions: dict[str, str]
    settings: dict[str, Any] = {}


class PlannedStage(Struct, frozen=True):
    name: str
    seconds: float
    epochs: float | None


class DryRun(Struct, frozen=True):
    stages: list[PlannedStage]
    seconds: float  # for the whole command, with the start-up that this one took
    notes: list[str]
