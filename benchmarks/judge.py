"""Put one untrained network through slimcut, and through Torch-Pruning, with no hints to slimcut."""

import copy
import signal
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

import slimcut
from slimcut.card import card_of
from slimcut.errors import first_line
from slimcut.graph.example import tensors_in
from slimcut.graph.record import record
from slimcut.graph.state import gammas
from slimcut.models.heads import find_heads
from tests.oracles import assert_cut_is_right, assert_same_outputs, enliven, outputs, silence_every_fourth

SIZES = (64, 224, 256, 299, 384, 448)  # the first that the network runs at, in both modes
RIVAL_SECONDS = 60


@dataclass
class Verdict:
    name: str
    size: int
    left: float | None = None  # the share of parameters after max_params="70%"
    prunable: float | None = None
    seconds: float | None = None
    failure: str | None = None
    rival: str | None = None


def prepared(name: str) -> tuple[torch.nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    model = slimcut.create_model(name)
    for size in (*SIZES[:1], *card_of(model).shape[:1], *SIZES[1:]):
        example = torch.randn(2, 3, size, size)
        if not any(record(model, example, train).error for train in (False, True)):
            return enliven(model, example), example
    raise SystemExit(f"{name} runs at none of the sizes {SIZES}")


def judge(name: str, rival: bool = False, export: bool = False) -> Verdict:
    model, example = prepared(name)
    verdict = Verdict(name, example.shape[-1], rival=try_rival(model, example) if rival else None)
    try:
        start = time.perf_counter()
        result = slimcut.prune(model, example, max_params="70%")
        verdict.seconds = time.perf_counter() - start
        verdict.left, verdict.prunable = result.after.params / result.before.params, result.graph.prunable_share
        assert 0.67 <= verdict.left <= 0.7, "missed the budget"
        with tempfile.TemporaryDirectory() as folder:
            assert_cut_is_right(model, example, result, None, Path(folder), tolerance=1e-3)
            if export:  # which compares the file with the model
                slimcut.export_onnx(result.model, example, Path(folder, "model.onnx"))
        with suppress(*[slimcut.NothingCutError] * bool(len(result.graph.blended))):
            if gammas(model):
                silent = slimcut.prune(silence_every_fourth(model), example, threshold=1e-6, round_to=1)
                assert silent.after.params < silent.before.params
                assert_same_outputs(silent.model, model, example, 1e-3)
    except slimcut.ExportError as error:
        verdict.failure = f"cut, but not exported: {error}".replace("|", "")
    except slimcut.SlimcutError as error:
        verdict.failure = "refuses: " + ". ".join(str(error).split(". ")[:2]).replace("|", "")
        verdict.prunable = slimcut.analyze(model, example).prunable_share
    except Exception as error:
        verdict.failure = f"FAULT: {first_line(error)} at {traceback.extract_tb(error.__traceback__)[-1].name}"
    return verdict


def try_rival(model: torch.nn.Module, example: torch.Tensor) -> str:
    """An easier test than slimcut's: told the output layers, it need only give a smaller model that runs."""
    import torch_pruning

    def give_up(*_: object) -> None:
        raise TimeoutError

    pruned = copy.deepcopy(model)
    heads = [pruned.get_submodule(name) for name in find_heads(pruned, example)]
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(RIVAL_SECONDS)
    try:
        importance = torch_pruning.importance.GroupMagnitudeImportance()
        torch_pruning.pruner.BasePruner(pruned, example, importance, pruning_ratio=0.2, ignored_layers=heads).step()
        if [each.shape for each in outputs(pruned, example)] != [each.shape for each in outputs(model, example)]:
            return "changes the outputs"
        sum(each.sum() for each in tensors_in(pruned.train()(example))).backward()
    except TimeoutError:
        return "times out"
    except Exception:
        return "crashes"
    finally:
        signal.alarm(0)
    sizes = [sum(each.numel() for each in one.parameters()) for one in (pruned, model)]
    return "runs" if sizes[0] < sizes[1] else "cuts nothing"
