"""The slimcut command."""

import json
import logging
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import import_module
from inspect import Signature, signature
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Annotated, Any

import typer

from slimcut import result as results
from slimcut.cli import display
from slimcut.cli import options as o
from slimcut.errors import NotMetError, SlimcutError, first_line, is_out_of_memory
from slimcut.progress import console, log, progress_bar, say
from slimcut.units import parse_image_size

if TYPE_CHECKING:
    import torch

    from slimcut.deploy.target import Target
    from slimcut.loading import ModelOptions
    from slimcut.workflow.config import DataOptions

NOT_MET, BAD_INPUT, INTERRUPTED = 1, 2, 130
_DEMO_MODEL = "vgg:16,M,32,M,64,64,M,128"

app = typer.Typer(
    help="Make a vision model smaller and faster by removing channels, heads and blocks.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        say("Warning: " * warning + record.getMessage(), "yellow" if warning else None)


def _execute(work: Callable[[], Any], show: Callable[[Any], None], as_json: bool, is_job: bool = False) -> None:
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
            import_module("slimcut.workflow.commands.run")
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
        print(json.dumps(results.as_json(result)))
    else:
        show(result)
    raise typer.Exit(NOT_MET if getattr(result, "failure", None) else 0)


def _command(options: str, name: str | None = None) -> Callable[[Callable[..., None]], None]:
    """Register a function that takes its arguments by name, and these options and --json as keywords."""

    def register(function: Callable[..., None]) -> None:
        *arguments, _ = signature(function).parameters.values()
        parameters = [*arguments, *o.parameters(f"{options} as_json")]
        function.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        function.__annotations__ = {each.name: each.annotation for each in parameters}
        app.command(name)(function)

    return register


def _model(name: str, given: dict[str, Any]) -> "ModelOptions":
    from slimcut.loading import ModelOptions

    plain = {key: given[key] for key in o.MODEL.split() if given.get(key) is not None}
    readers = {"image_size": lambda text, _: parse_image_size(text), "classes": lambda text, _: o.class_names(text)}
    for key in plain.keys() & {*readers, "mean", "std", "pixel_range"}:
        plain[key] = readers.get(key, o.numbers)(plain[key], f"--{key.replace('_', '-')}")
    return ModelOptions(name, **plain)


def _data(given: dict[str, Any]) -> "DataOptions":
    from slimcut.workflow.config import DataOptions

    columns = o.items(given.get("columns"))
    return DataOptions(
        given["data"], given.get("task"), o.mask_values(given.get("ignore")), tuple(columns) if columns else None
    )


def _target(given: dict[str, Any]) -> "Target":
    from slimcut.deploy.target import Target

    return Target(**o.deploy_flags(given))


def _device(given: dict[str, Any]) -> "torch.device":
    from slimcut.devices import choose_device

    return choose_device(given["device"])


def _run_job(command: str, given: dict[str, Any], **fixed: Any) -> None:
    started, arguments = monotonic(), o.command_line(command, given)
    given = {**given, **fixed}

    def work() -> object:
        from slimcut.workflow.commands.run import carry_out
        from slimcut.workflow.config import Config

        plain = {
            key: given[key]
            for key in ("out", "recipe", "seed", "overwrite", "teacher", "device", "dry_run")
            if key in given
        }
        flags, inputs = o.recipe_flags(command, given), (_model(given["model"], given), _data(given))
        return carry_out(Config(command, *inputs, flags=flags, arguments=arguments, started=started, **plain))

    _execute(work, display.show_result, given["as_json"], is_job=True)


@_command("out.demo device overwrite")
def demo(**given: Any) -> None:
    """Slim a small network on a bundled Fashion-MNIST sample. Needs no download."""
    _run_job("demo", given, model=_DEMO_MODEL, data="fashion-mnist-sample", recipe="demo")


@_command(
    f"data out {o.AMOUNT} rounds min_accuracy {o.METHOD} time epochs finetune_epochs lr finetune_lr batch_size "
    f"optimizer shrink l1 freeze distill {o.DEPLOYMENT} profile {o.RUN}"
)
def run(model: o.Model, **given: Any) -> None:
    """Train or cut a model to a budget, export it, and measure before and after."""
    _run_job("run", {"model": model, **given})


@_command(f"data out {o.LEVELS} {o.METHOD} time.sweep epochs batch_size {o.DEPLOYMENT} profile {o.RUN}")
def sweep(model: o.Model, **given: Any) -> None:
    """Cut a trained model at several levels, and compare their scores against compression."""
    _run_job("sweep", {"model": model, **given})


@_command(f"data out.file time epochs lr batch_size l1 optimizer {o.RUN}")
def train(model: o.Model, **given: Any) -> None:
    """Train with an L1 penalty on every BatchNorm scale."""
    _run_job("train", {"model": model, **given})


@_command(f"data out.file {o.AMOUNT} {o.METHOD} {o.DEPLOYMENT} profile {o.RUN}")
def prune(model: o.Model, **given: Any) -> None:
    """Cut channels and refit what remains, with no training."""
    _run_job("prune", {"model": model, **given})


@_command(f"data out.file time epochs lr batch_size freeze distill teacher optimizer precision keep_float {o.RUN}")
def finetune(model: o.Model, **given: Any) -> None:
    """Train a cut model at a lower rate, distilling from the unpruned one."""
    _run_job("finetune", {"model": model, **given})


@_command(f"out.file data.optional {o.DEPLOYMENT} {o.MODEL} {o.TASK} device overwrite")
def export(model: o.Model, **given: Any) -> None:
    """Write the model for one runtime, and check it there against the model."""

    def work() -> object:
        from slimcut.workflow.commands.export import export

        if not given["data"] and any(given[key] for key in o.TASK.split()):
            raise SlimcutError("--task, --ignore and --columns say how to read --data. Give that too.")
        data = _data(given) if given["data"] else None
        return export(_model(model, given), data, given["out"], given["overwrite"], _target(given), _device(given))

    _execute(work, display.show_figures, given["as_json"])


@_command(f"out {o.FORM} latency_threads.probe {o.MODEL} overwrite")
def profile(model: o.Model, **given: Any) -> None:
    """Write a folder that times the model's cuts on another device, for --profile."""

    def work() -> object:
        from slimcut.workflow.commands.profile import profile

        return profile(_model(model, given), given["out"], given["overwrite"], _target(given))

    _execute(work, display.show_probe, given["as_json"])


@_command(f"data latency_batch latency_threads {o.MODEL} {o.TASK} device", "eval")
def evaluate(model: o.File, **given: Any) -> None:
    """Measure the score, bytes and latency."""

    def work() -> object:
        from slimcut.workflow.commands.evaluate import evaluate_file

        return evaluate_file(_model(model, given), _data(given), _target(given), _device(given))

    _execute(work, display.show_figures, given["as_json"])


@_command(f"top out.pictures {o.MODEL} task device overwrite")
def predict(
    model: o.File,
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE...", help="Image files, or folders of them.")],
    **given: Any,
) -> None:
    """Run a model on images, prepared as its file says."""

    def work() -> object:
        from slimcut.workflow.commands.predict import predict

        plain = (given[key] for key in ("task", "top", "out", "overwrite"))
        return predict(_model(model, given), images, _device(given), *plain)

    _execute(work, display.show_predictions, given["as_json"])


@_command("")
def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The --out folder of a finished command.")], **given: Any
) -> None:
    """Rebuild report.html and the plots from a run's files."""
    _execute(
        lambda: import_module("slimcut.workflow.commands.report").report(folder), display.show_file, given["as_json"]
    )


@_command(o.MODEL)
def inspect(model: o.Model, **given: Any) -> None:
    """Show the channel groups, what is pinned and why, parameters, MACs and gamma health."""

    def work() -> object:
        from slimcut.workflow.commands.inspect import inspect

        return inspect(_model(model, given))

    _execute(work, display.show_inspection, given["as_json"])


def main() -> None:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks Linux for huge pages: far fewer page faults
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # for names that a console cannot show
    app(prog_name="slimcut")
