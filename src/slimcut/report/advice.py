"""What to try next. Each rule reads the run's own figures, and speaks only if they call for it."""

import math
from collections.abc import Iterator

from slimcut.report.run import Run

_NOTABLE = 0.01  # of the score
_OVERFIT = 0.08
_WIDE = 0.04  # the confidence interval
_FEWEST_IN_CLASS, _CLASS_FALL = 20, 0.1


def advice(run: Run) -> list[str]:
    if run.setup.command == "demo":  # it takes none of the options that advice names
        return []
    return [line for rule in (_score, _training, _speed, _size, _classes, _certainty) for line in rule(run)]


def _score(run: Run) -> Iterator[str]:
    metric, before, after = run.metric, run.before, run.after
    if not run.starts_trained or (after.params >= before.params and after.macs >= before.macs):
        return
    lost, fall = metric.lost(before.score, after.score), metric.fall(before.score, after.score)
    subject = "The deepest level" if run.levels else "The model"
    lowering = 0 if after.fp32_score is None else metric.lost(after.fp32_score, after.score)
    last = next((stage for _, stage in run.stages[::-1] if stage.epochs or stage.widths), None)
    fell = f"{subject} lost {metric.show_points(lost, 1)}" + f" of {metric.name}" * (not metric.is_share)
    timed = run.setup.recipe["time"] not in ("0", "auto", "none")
    if fall > _NOTABLE and lowering > lost / 2:
        part = metric.show_points(lowering, 1)
        yield f"{fell}, {part} of that to {after.precision}. --keep-float keeps layers in fp32."
    elif fall > _NOTABLE and not run.epochs:
        yield f"{fell} and was not fine-tuned. Give {'a longer ' * timed}--time to win some back."
    elif fall > _NOTABLE and last and last.kept is False:
        yield f"{fell}, and fine-tuning did not win that back. Give a larger budget, or more images."
    elif fall > _NOTABLE:
        yield f"{fell} even with fine-tuning. Give a longer --time or a larger budget."
    elif fall < _NOTABLE / 4 and run.result.met and not run.result.max_drop:
        yield f"{subject} kept its {metric.name}, so it may bear a deeper cut. --max-drop finds how deep."


def _training(run: Run) -> Iterator[str]:
    if not run.epochs or next(each for _, each in run.stages[::-1] if each.epochs).kept is False:
        return
    last, metric = run.epochs[-1], run.metric
    if last.train_score is not None and metric.is_share and metric.fall(last.train_score, last.val_score) > _OVERFIT:
        yield (
            f"Training ended at {last.train_score:.1%} on its own images but {last.val_score:.1%} on validation. "
            f"More images will help more than more time."
        )
    elif len(run.epochs) < 15 and not run.starts_trained:
        yield f"The network had only {len(run.epochs)} epochs from scratch. A longer --time should improve it."


def _speed(run: Run) -> Iterator[str]:
    fewer, faster = run.before.macs / run.after.macs, run.before.latency_ms / run.after.latency_ms
    if faster < 1 and run.after.precision not in (None, "fp32"):
        yield (
            f"In {run.after.precision} the model takes {1 / faster:.1f}x as long as before on this CPU. Time it on "
            f"the device, try another --runtime, or stay with fp32."
        )
    elif fewer > 1 and faster - 1 < (fewer - 1) / 2 and "latency_ms" not in (run.result.budget or ()):
        yield f"{fewer:.1f}x fewer MACs gave {faster:.2f}x the speed. If speed is the aim, use --max-latency."


def _size(run: Run) -> Iterator[str]:
    if "bytes" in (run.result.budget or ()) and run.after.precision in (None, "fp32"):
        yield "In the same size, --precision fp16 keeps about twice the parameters, and int8 nearly four times."


def _classes(run: Run) -> Iterator[str]:
    """The class that fell most, if that is beyond what chance gives the worst of so many."""
    rows = [row for row in run.classes if row.images >= _FEWEST_IN_CLASS]
    if not run.starts_trained or not run.metric.is_share or not rows:
        return
    row = max(rows, key=lambda each: each.scores["before"] - each.after)
    old, new = row.scores["before"], row.after
    noise = math.sqrt(2 * math.log(1 + len(rows)) * (old * (1 - old) + new * (1 - new)) / row.images)
    if old - new > max(_CLASS_FALL, noise):
        yield f"The class “{row.name}” fell from {old:.0%} to {new:.0%}. Check that you can afford that."


def _certainty(run: Run) -> Iterator[str]:
    low, high = run.interval(run.after) or (0, 0)
    if run.metric.is_share and high - low > _WIDE:
        yield (
            f"With {run.result.images:,} images, the {run.metric.name} is known only to lie between {low:.1%} and "
            f"{high:.1%}. Add images before trusting a small difference."
        )
