"""How much faster a cut runs in ONNX Runtime, beside Torch-Pruning's at the same MACs. Batch 1, all timed in turns.

python -m benchmarks.latency MODEL DATA SHARE_OF_MACS

The cuts are not refitted, since the weights' values do not change the time.
"""

import sys
from functools import partial

import torch

from benchmarks.rival import Contest
from slimcut.deploy.exporter import Exporter
from slimcut.deploy.measure import timings
from slimcut.deploy.onnx.runtime import OnnxModel
from slimcut.deploy.target import Target
from slimcut.pruning.budget import Budget
from slimcut.pruning.calibration import Calibration
from slimcut.pruning.pruner import Pruner
from slimcut.pruning.request import Request

CALIBRATION, ROUNDS = 256, 30


def cuts(contest: Contest, share: float) -> dict[str, torch.nn.Module]:
    model, example = contest.model, contest.example
    pruner = Pruner(model, example, partial(Calibration, contest.calibration, example, CALIBRATION))
    models = {"uncut": model, "slimcut": pruner.cut(Request(Budget(shares={"macs": share}))).model}
    for round_to in (None, 8):
        rival = contest.cuts_around("group magnitude", "layer", "macs", share, round_to)[1]
        models[f"Torch-Pruning, round_to={round_to}"] = rival
    return models


if __name__ == "__main__":
    contest = Contest(sys.argv[1], None, sys.argv[2])
    models = cuts(contest, float(sys.argv[3]))
    exporter = Exporter(contest.model, contest.example, Target())
    runtimes = [OnnxModel(exporter.exported(model, None).onnx) for model in models.values()]
    times = timings([partial(runtime, contest.example) for runtime in runtimes], ROUNDS)
    for (name, model), time in zip(models.items(), times, strict=True):
        spread = "{:.2f} to {:.2f}".format(*time.quartiles)
        speed = f"{time.median:.2f} ms ({spread}), {times[0].median / time.median:.2f}x"
        print(f"{name}: {contest.share(model, 'macs'):.1%} of MACs, {speed}")
