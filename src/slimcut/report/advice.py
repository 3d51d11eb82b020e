"""What to try next. Each rule reads the run's own figures, and speaks only if they call for it."""

import math
from collections.abc import Iterator

from slimcut.report.run import Run, interval

_NOTABLE = 0.01  # of accuracy
_OVERFIT = 0.08
_WIDE = 0.02  # half of the confidence interval
_FEWEST_IN_CLASS, _CLASS_FALL = 20, 0.1


def advice(run: Run) -> list[str]:
    if run.config.get("command") == "demo":  # it takes none of the options that advice names
        return []
    return [line for rule in (_accuracy, _training, _speed, _size, _classes, _certainty) for line in rule(run)]


def _accuracy(run: Run) -> Iterator[str]:
    lost = run.before["accuracy"] - run.after["accuracy"]
    if not run.starts_trained or run.after["params"] >= run.before["params"]:
        return
    subject = "The deepest level" if run.levels else "The model"
    lowering = run.after.get("fp32_accuracy", 0) - run.after["accuracy"]
    tunings = [stage for stage in run.stages if "kept" in stage and stage["name"] != "sparse training"]
    fell, timed = f"{subject} lost {100 * lost:.1f} points", run.config["recipe"]["time"] not in ("0", "auto", "none")
    if lost > _NOTABLE and lowering > lost / 2:
        yield f"{fell}, {100 * lowering:.1f} of them to {run.after['precision']}. --keep-float keeps layers in fp32."
    elif lost > _NOTABLE and not tunings and not run.epochs:
        yield f"{fell} and was not fine-tuned. Give {'a longer ' * timed}--time to win some of them back."
    elif lost > _NOTABLE and tunings and not tunings[-1]["kept"]:
        yield f"{fell}, and fine-tuning did not win them back. Give a larger budget, or more images."
    elif lost > _NOTABLE:
        yield f"{fell} even with fine-tuning. Give a longer --time or a larger budget."
    elif lost < _NOTABLE / 4 and run.result["met"] and "max_drop" not in run.result:
        yield f"{subject} kept its accuracy, so it may bear a deeper cut. --max-drop 1.0 finds how deep."


def _training(run: Run) -> Iterator[str]:
    if not run.epochs or not next(each for each in run.stages[::-1] if "epochs" in each).get("kept", True):
        return
    last = run.epochs[-1]
    if last["train_accuracy"] - last["val_accuracy"] > _OVERFIT:
        yield (
            f"Training ended at {last['train_accuracy']:.1%} on its own images but {last['val_accuracy']:.1%} on "
            f"validation. More images will help more than more time."
        )
    elif len(run.epochs) < 15 and not run.starts_trained:
        yield f"The network had only {len(run.epochs)} epochs from scratch. A longer --time should raise its accuracy."


def _speed(run: Run) -> Iterator[str]:
    fewer, faster = (run.before[key] / run.after[key] for key in ("macs", "latency_ms"))
    if faster < 1 and run.after.get("precision", "fp32") != "fp32":
        yield (
            f"In {run.after['precision']} the model takes {1 / faster:.1f}x as long as before on this CPU. Time it on "
            f"the device, or stay with fp32 if that is a CPU too."
        )
    elif fewer > 1 and faster - 1 < (fewer - 1) / 2 and "latency_ms" not in run.result.get("budget", ()):
        yield f"{fewer:.1f}x fewer MACs gave {faster:.2f}x the speed. If speed is the aim, use --max-latency."


def _size(run: Run) -> Iterator[str]:
    if "bytes" in run.result.get("budget", ()) and run.after.get("precision", "fp32") == "fp32":
        yield "In the same size, --precision fp16 keeps about twice the parameters, and int8 nearly four times."


def _classes(run: Run) -> Iterator[str]:
    """The class that fell most, if that is beyond what chance gives the worst of so many."""
    if not run.starts_trained or not (rows := [row for row in run.classes if row["images"] >= _FEWEST_IN_CLASS]):
        return
    pairs = [(row["accuracies"]["before"], [*row["accuracies"].values()][-1], row) for row in rows]
    old, new, row = max(pairs, key=lambda pair: pair[0] - pair[1])
    noise = math.sqrt(2 * math.log(1 + len(rows)) * (old * (1 - old) + new * (1 - new)) / row["images"])
    if old - new > max(_CLASS_FALL, noise):
        yield f"The class “{row['name']}” fell from {old:.0%} to {new:.0%}. Check that you can afford that."


def _certainty(run: Run) -> Iterator[str]:
    low, high = interval(run.after["accuracy"], run.result["images"])
    if high - low > 2 * _WIDE:
        yield (
            f"With {run.result['images']:,} images, the accuracy is known only to lie between {low:.1%} and "
            f"{high:.1%}. Add images before trusting a small difference."
        )
