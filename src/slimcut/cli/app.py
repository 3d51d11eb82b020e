"""The slimcut command."""

import json
import logging
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Annotated, Any

import typer

from slimcut.cli import display
from slimcut.cli import options as o
from slimcut.errors import NotMetError, SlimcutError, first_line, is_out_of_memory
from slimcut.progress import console, log, progress_bar, say

if TYPE_CHECKING:
    from slimcut.deploy.target import Target
    from slimcut.loading import ModelOptions

NOT_MET, BAD_INPUT, INTERRUPTED = 1, 2, 130
_DEMO_MODEL = "vgg:16,M,32,M,64,64,M,128"

app = typer.Typer(
    help="Make a convolutional network smaller and faster by removing whole channels.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        say("Warning: " * warning + record.getMessage(), "yellow" if warning else None)


def _execute(
    work: Callable[[], Mapping[str, Any]],
    show: Callable[[Mapping[str, Any]], None],
    as_json: bool,
    is_job: bool = False,
) -> None:
    """Under torchrun, the ranks after 0 take part only in a job, and say nothing but errors."""
    leads = os.environ.get("WORLD_SIZE", "1") == "1" or os.environ.get("RANK", "0") == "0"
    if not leads and not is_job:
        return
    from PIL import Image

    Image.MAX_IMAGE_PIXELS = None  # slimcut has its own limit, and Pillow's is under what some cameras take
    log.handlers, log.propagate = [_Stderr()], False
    log.setLevel(logging.INFO if leads else logging.ERROR)
    console.file = sys.stderr  # as it is now: progress goes on while an export's own output is silenced
    try:
        with progress_bar("loading PyTorch"):
            import_module("slimcut.workflow.commands")
        with redirect_stdout(sys.stderr), progress_bar("working"):  # a model that prints must not spoil the JSON
            result = work()
    except (SlimcutError, OSError) as error:
        say(f"Error: {error}", "red")
        raise typer.Exit(NOT_MET if isinstance(error, NotMetError) else BAD_INPUT) from None
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        say(f"Error: Out of memory ({first_line(error)}). Lower --image-size, --batch-size or --calibration.", "red")
        raise typer.Exit(BAD_INPUT) from None
    except KeyboardInterrupt:
        if leads and is_job:
            say("Interrupted. Run the same command to go on from the last checkpoint.")
        raise typer.Exit(INTERRUPTED) from None
    finally:
        console.file = None  # type: ignore[assignment]
    if not leads:
        return
    if as_json:
        print(json.dumps(result))
    else:
        show(result)
    raise typer.Exit(NOT_MET if result.get("failure") else 0)


def _model_options(given: dict[str, Any]) -> "ModelOptions":
    from slimcut.loading import ModelOptions

    keys = ("pretrained", "weights", "weights_key", "factory", "image_size", "resize", "crop")
    plain = {key: given[key] for key in keys if key in given}
    plain |= {key: o.numbers(given.get(key), f"--{key.replace('_', '-')}") for key in ("mean", "std", "pixel_range")}
    return ModelOptions(given["model"], classes=o.class_names(given.get("classes")), **plain)


def _target(given: dict[str, Any]) -> "Target":
    from slimcut.deploy.target import Target

    return Target(**o.deploy_flags(given))


def _run_job(command: str, given: dict[str, Any], **fixed: Any) -> None:
    started, arguments = monotonic(), o.command_line(command, given)
    given = {**given, **fixed}

    def work() -> dict[str, Any]:
        from slimcut.workflow.commands import carry_out
        from slimcut.workflow.job import Order

        flags = o.recipe_flags(command, given)
        settings = {key: given[key] for key in ("data", "out", "recipe", "seed", "overwrite")}
        settings |= {"teacher": given.get("teacher"), "arguments": arguments, "started": started}
        order = Order(command, _model_options(given), flags=flags, **settings)
        return carry_out(order)

    show = display.show_sweep if command == "sweep" else display.show_comparison
    _execute(work, show, given["as_json"], is_job=True)


@app.command()
def demo(out: o.Out = Path("slimcut-demo"), overwrite: o.Overwrite = False, as_json: o.Json = False) -> None:
    """Slim a small network on a bundled Fashion-MNIST sample. Needs no download."""
    _run_job("demo", locals(), model=_DEMO_MODEL, data="fashion-mnist-sample", recipe="demo", seed=0)


# fmt: off
@app.command()
def run(
    model: o.Model, data: o.Data, out: o.Out,
    max_size: o.MaxSize = None, max_params: o.MaxParams = None, max_macs: o.MaxMacs = None,
    max_latency: o.MaxLatency = None, max_drop: o.MaxDrop = None,
    ratio: o.Ratio = None, scope: o.Scope = None, threshold: o.Threshold = None,
    protect: o.Protect = None, round_to: o.RoundTo = None, rounds: o.Rounds = None, min_accuracy: o.MinAccuracy = None,
    criterion: o.Criterion = None, recovery: o.Recovery = None, calibration: o.Calibration = None,
    time: o.Time = None, epochs: o.Epochs = None, finetune_epochs: o.FinetuneEpochs = None,
    lr: o.Lr = None, finetune_lr: o.FinetuneLr = None, batch_size: o.BatchSize = None,
    optimizer: o.Optimizer = None, shrink: o.Shrink = None,
    l1: o.L1 = None, freeze: o.Freeze = None, distill: o.Distill = None,
    precision: o.Precision = None, symmetric: o.Symmetric = None, keep_float: o.KeepFloat = None,
    latency_batch: o.LatencyBatch = None, latency_threads: o.LatencyThreads = None,
    pretrained: o.Pretrained = False, weights: o.Weights = None, factory: o.Factory = None,
    image_size: o.ImageSize = None, mean: o.Mean = None, std: o.Std = None, classes: o.Classes = None,
    resize: o.Resize = None, crop: o.Crop = None, pixel_range: o.PixelRange = None, weights_key: o.WeightsKey = None,
    recipe: o.Recipe = None, seed: o.Seed = 0, overwrite: o.Overwrite = False, as_json: o.Json = False,
) -> None:
    """Train or cut a model to a budget, export it, and measure before and after."""
    _run_job("run", locals())


@app.command()
def sweep(
    model: o.Model, data: o.Data, out: o.Out,
    remove_params: o.RemoveParams = None, remove_channels: o.RemoveChannels = None,
    scope: o.Scope = None, protect: o.Protect = None, round_to: o.RoundTo = None,
    criterion: o.Criterion = None, recovery: o.Recovery = None, calibration: o.Calibration = None,
    time: o.SweepTime = None, epochs: o.Epochs = None, batch_size: o.BatchSize = None,
    precision: o.Precision = None, symmetric: o.Symmetric = None, keep_float: o.KeepFloat = None,
    latency_batch: o.LatencyBatch = None, latency_threads: o.LatencyThreads = None,
    pretrained: o.Pretrained = False, weights: o.Weights = None, factory: o.Factory = None,
    image_size: o.ImageSize = None, mean: o.Mean = None, std: o.Std = None, classes: o.Classes = None,
    resize: o.Resize = None, crop: o.Crop = None, pixel_range: o.PixelRange = None, weights_key: o.WeightsKey = None,
    recipe: o.Recipe = None, seed: o.Seed = 0, overwrite: o.Overwrite = False, as_json: o.Json = False,
) -> None:
    """Cut a trained model at several levels, and compare accuracy against compression."""
    _run_job("sweep", locals())


@app.command()
def train(
    model: o.Model, data: o.Data, out: o.OutOrFile,
    time: o.Time = None, epochs: o.Epochs = None, lr: o.Lr = None, batch_size: o.BatchSize = None, l1: o.L1 = None,
    optimizer: o.Optimizer = None,
    pretrained: o.Pretrained = False, weights: o.Weights = None, factory: o.Factory = None,
    image_size: o.ImageSize = None, mean: o.Mean = None, std: o.Std = None, classes: o.Classes = None,
    resize: o.Resize = None, crop: o.Crop = None, pixel_range: o.PixelRange = None, weights_key: o.WeightsKey = None,
    recipe: o.Recipe = None, seed: o.Seed = 0, overwrite: o.Overwrite = False, as_json: o.Json = False,
) -> None:
    """Train with an L1 penalty on every BatchNorm scale."""
    _run_job("train", locals())


@app.command()
def prune(
    model: o.Model, data: o.Data, out: o.OutOrFile,
    max_size: o.MaxSize = None, max_params: o.MaxParams = None, max_macs: o.MaxMacs = None,
    max_latency: o.MaxLatency = None, max_drop: o.MaxDrop = None,
    ratio: o.Ratio = None, scope: o.Scope = None, threshold: o.Threshold = None,
    protect: o.Protect = None, round_to: o.RoundTo = None,
    criterion: o.Criterion = None, recovery: o.Recovery = None, calibration: o.Calibration = None,
    precision: o.Precision = None, symmetric: o.Symmetric = None, keep_float: o.KeepFloat = None,
    latency_batch: o.LatencyBatch = None, latency_threads: o.LatencyThreads = None,
    pretrained: o.Pretrained = False, weights: o.Weights = None, factory: o.Factory = None,
    image_size: o.ImageSize = None, mean: o.Mean = None, std: o.Std = None, classes: o.Classes = None,
    resize: o.Resize = None, crop: o.Crop = None, pixel_range: o.PixelRange = None, weights_key: o.WeightsKey = None,
    recipe: o.Recipe = None, seed: o.Seed = 0, overwrite: o.Overwrite = False, as_json: o.Json = False,
) -> None:
    """Cut channels and refit what remains, with no training."""
    _run_job("prune", locals())


@app.command()
def finetune(
    model: o.Model, data: o.Data, out: o.OutOrFile,
    time: o.Time = None, epochs: o.Epochs = None, lr: o.Lr = None, batch_size: o.BatchSize = None,
    freeze: o.Freeze = None, distill: o.Distill = None, teacher: o.Teacher = None, optimizer: o.Optimizer = None,
    precision: o.Precision = None, keep_float: o.KeepFloat = None,
    pretrained: o.Pretrained = False, weights: o.Weights = None, factory: o.Factory = None,
    image_size: o.ImageSize = None, mean: o.Mean = None, std: o.Std = None, classes: o.Classes = None,
    resize: o.Resize = None, crop: o.Crop = None, pixel_range: o.PixelRange = None, weights_key: o.WeightsKey = None,
    recipe: o.Recipe = None, seed: o.Seed = 0, overwrite: o.Overwrite = False, as_json: o.Json = False,
) -> None:
    """Train a cut model at a lower rate, distilling from the unpruned one."""
    _run_job("finetune", locals())


@app.command()
def export(
    model: o.Model, out: o.OutOrFile,
    data: Annotated[str | None, typer.Option(metavar="DIR", help="Calibrate, check and score on these images.")] = None,
    precision: o.Precision = None, symmetric: o.Symmetric = None, keep_float: o.KeepFloat = None,
    latency_batch: o.LatencyBatch = None, latency_threads: o.LatencyThreads = None,
    pretrained: o.Pretrained = False, weights: o.Weights = None, factory: o.Factory = None,
    image_size: o.ImageSize = None, mean: o.Mean = None, std: o.Std = None, classes: o.Classes = None,
    resize: o.Resize = None, crop: o.Crop = None, pixel_range: o.PixelRange = None, weights_key: o.WeightsKey = None,
    overwrite: o.Overwrite = False, as_json: o.Json = False,
) -> None:
    """Write one ONNX file, checked against the model in ONNX Runtime."""
    given = locals()
    from slimcut.workflow import single

    def work() -> dict[str, Any]:
        return single.export(_model_options(given), data, out, overwrite, _target(given))

    _execute(work, display.show_figures, as_json)


@app.command("eval")
def evaluate(
    model: Annotated[str, typer.Argument(metavar="FILE", help="A .safetensors or .onnx file, or any MODEL.")],
    data: o.Data,
    latency_batch: o.LatencyBatch = None, latency_threads: o.LatencyThreads = None,
    pretrained: o.Pretrained = False, weights: o.Weights = None, factory: o.Factory = None,
    image_size: o.ImageSize = None, mean: o.Mean = None, std: o.Std = None, classes: o.Classes = None,
    resize: o.Resize = None, crop: o.Crop = None, pixel_range: o.PixelRange = None, weights_key: o.WeightsKey = None,
    as_json: o.Json = False,
) -> None:
    """Measure accuracy, bytes and latency."""
    given = locals()
    from slimcut.workflow.evaluating import evaluate

    _execute(lambda: evaluate(_model_options(given), data, _target(given)), display.show_figures, as_json)


@app.command()
def predict(
    model: Annotated[str, typer.Argument(metavar="FILE", help="A .safetensors or .onnx file, or any MODEL.")],
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE...", help="Image files, or folders of them.")],
    top: Annotated[int, typer.Option(min=1, help="How many classes to show for each image.")] = 1,
    pretrained: o.Pretrained = False, weights: o.Weights = None, factory: o.Factory = None,
    image_size: o.ImageSize = None, mean: o.Mean = None, std: o.Std = None, classes: o.Classes = None,
    resize: o.Resize = None, crop: o.Crop = None, pixel_range: o.PixelRange = None, weights_key: o.WeightsKey = None,
    as_json: o.Json = False,
) -> None:
    """Classify images, prepared as the model's file says."""
    given = locals()
    from slimcut.workflow.predict import predict

    _execute(lambda: predict(_model_options(given), images, top), display.show_predictions, as_json)


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The --out folder of a finished command.")],
    as_json: o.Json = False,
) -> None:
    """Rebuild report.html and the plots from a run's files."""
    from slimcut.workflow import commands

    _execute(lambda: commands.report(folder), display.show_figures, as_json)


@app.command()
def inspect(
    model: o.Model,
    pretrained: o.Pretrained = False, weights: o.Weights = None, factory: o.Factory = None,
    image_size: o.ImageSize = None, mean: o.Mean = None, std: o.Std = None, classes: o.Classes = None,
    resize: o.Resize = None, crop: o.Crop = None, pixel_range: o.PixelRange = None, weights_key: o.WeightsKey = None,
    as_json: o.Json = False,
) -> None:
    """Show the channel groups, what is pinned and why, parameters, MACs and gamma health."""
    given = locals()
    from slimcut.workflow import single

    _execute(lambda: single.inspect(_model_options(given)), display.show_inspection, as_json)
# fmt: on


def main() -> None:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks Linux for huge pages: far fewer page faults
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # for names that a console cannot show
    app(prog_name="slimcut")
