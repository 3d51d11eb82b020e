"""The control for training to a budget: VGG-11 narrowed to 3 MB by a rule, then trained in slimcut's own loop.

python -m benchmarks.narrow_control CIFAR10 OUT TIME [--macs RESULT_JSON] [MORE OPTIONS OF slimcut train]

Every layer keeps the same share. With --macs, that share falls from stage to stage by whichever factor gives the
network the MACs of that run's result too.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

LAYERS = (64, 0), (128, 1), (256, 2), (256, 2), (512, 3), (512, 3), (512, 4), (512, 4)  # widths, and pools before them
PARAMETERS, SIDE = 745_000, 32


def costs(widths):
    """Parameters and MACs, with ten classes."""
    weights = 9 * np.multiply([3, *widths[:-1]], widths)
    places = [(SIDE >> stage) ** 2 for _, stage in LAYERS]
    return int(weights.sum() + 2 * sum(widths) + 10 * widths[-1] + 10), int(weights @ places + 10 * widths[-1])


def widest(factor):
    """In multiples of 8, within the parameters."""
    tries = (
        [max(8, 8 * round(width * share * factor**stage / 8)) for width, stage in LAYERS]
        for share in np.arange(2, 0, -0.002)
    )
    return next(each for each in tries if costs(each)[0] <= PARAMETERS)


def layout(macs=None):
    widths = (
        min(map(widest, np.arange(0.5, 1.2, 0.005)), key=lambda each: abs(costs(each)[1] - macs)) if macs else widest(1)
    )
    stages = [
        ",".join(str(width) for width, (_, own) in zip(widths, LAYERS, strict=True) if own == stage)
        for stage in range(5)
    ]
    return f"vgg:{',M,'.join(stages)},M"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("data", "out", "time"):
        parser.add_argument(name)
    parser.add_argument("--macs", type=Path)
    given, more = parser.parse_known_args()
    model = layout(given.macs and json.loads(given.macs.read_bytes())["after"]["macs"])
    options = "--data", given.data, "--l1", "0", "--optimizer", "muon", "--time", given.time, "--out", given.out
    sys.exit(subprocess.run([sys.executable, "-m", "slimcut", "train", model, *options, *more], check=False).returncode)
