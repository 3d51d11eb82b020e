"""Plan for a stand-in device, a runtime on one thread, and set the cut beside a MAC-budget cut of equal latency.

python -m benchmarks.profiles MODEL DATA RUNTIME [SHARE]

The machine should be idle, since a profile holds milliseconds. Both cuts take channels only, and have no training.
"""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from slimcut.card import card_of, example_for
from slimcut.data.batches import Mixed, read_splits
from slimcut.deploy.exporter import Exporter
from slimcut.deploy.measure import timings
from slimcut.deploy.target import Target
from slimcut.loading import ModelOptions
from slimcut.pruning.budget import Budget
from slimcut.pruning.calibration import Calibration
from slimcut.pruning.costs import macs_on
from slimcut.pruning.pruner import Pruner
from slimcut.pruning.request import Request
from slimcut.tasks.evaluation import evaluate
from slimcut.workflow.config import DataOptions
from slimcut.workflow.inputs.matching import open_with_data

CALIBRATION, BISECTIONS = 512, 6


def main(name, data, runtime, share=0.7):
    matched = open_with_data(ModelOptions(name, pretrained=True), DataOptions(data))
    model, task = matched.model.eval(), matched.task
    training, reported = read_splits([matched.dataset.train, matched.dataset.reported[1]], card_of(model))
    example = example_for(reported.card)
    with tempfile.TemporaryDirectory() as folder:
        command = "profile", name, "--pretrained", "--runtime", runtime, "--latency-threads", "1", "--out", folder
        subprocess.run([sys.executable, "-m", "slimcut", *command], check=True)
        subprocess.run([sys.executable, Path(folder, "probe.py")], check=True)
        probed = json.loads((path := Path(folder, "profile.json")).read_bytes())["ms"][1]
        planner = Exporter(model, example, Target(runtime=runtime, profile=str(path)))
    device = Exporter(model, example, Target(runtime=runtime, latency_threads=1), tracer=planner.tracer)

    def measured(*models):
        return [
            each.median
            for each in timings([device.opened(device.stand_in(each)).timed(example[:1]) for each in models], 30)
        ]

    samples = partial(Calibration, Mixed(training, 0), example, CALIBRATION, task.distance(None))
    pruner = Pruner(model, example, samples, gauge=planner.gauge)
    ours = pruner.prune(Request(Budget({"latency_ms": float(share) * probed}), cut="channels"))
    low, high = 0.2, 1.0
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        first, second = measured(ours.model, pruner.cut(Request(Budget(shares={"macs": middle}))).model)
        low, high = (low, middle) if second > first else (middle, high)
    theirs = pruner.prune(Request(Budget(shares={"macs": high}), cut="channels"))  # the slower of the two ends
    whole, *times = measured(model, ours.model, theirs.model)
    print(f"uncut: {probed:.2f} ms in the profile, {whole:.2f} ms now, {evaluate(task, model, reported).score:.2%}")
    for way, cut, ms in zip(("profile", "MACs"), (ours, theirs), times, strict=True):
        predicted, macs = planner.latency(cut.model), macs_on(cut.model, example) / macs_on(model, example)
        errors = f"{predicted / ms - 1:+.1%}, or {predicted / probed / (ms / whole) - 1:+.1%} as a share of the uncut"
        score = evaluate(task, cut.model, reported).score
        print(
            f"by {way}: predicted {predicted:.2f} ms, measured {ms:.2f} ms ({errors}), {macs:.0%} of MACs, {score:.2%}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
