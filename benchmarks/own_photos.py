"""A user's first job: a pretrained mobile network, a few folders of photos with no split, 1 MB in int8, 4 minutes.

    python -m benchmarks.own_photos CIFAR10_FOLDER DOGS_FOLDER SCRATCH [JOB ...]

The classes are renamed, so that each model needs a new head. Each run is timed from outside.
"""

import json
import random
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Job:
    model: str
    source: str
    classes: slice  # of the source's sorted folders
    budget: int = 1_000_000
    seconds: int = 240


JOBS = {
    "mobilenetv3-cifar": Job("mobilenetv3_small_100.lamb_in1k", "cifar", slice(0, 10, 2)),
    "mobilenetv3-dogs": Job("mobilenetv3_small_100.lamb_in1k", "dogs", slice(0, 100, 20)),
    "mobilenetv2-cifar": Job("mobilenetv2_100.ra_in1k", "cifar", slice(1, 10, 2)),
    "mobilenetv2-dogs": Job("mobilenetv2_100.ra_in1k", "dogs", slice(7, 100, 20)),
    "efficientnet-cifar": Job("efficientnet_b0.ra_in1k", "cifar", slice(5, 10), 2_500_000),
    "resnet18-dogs": Job("resnet18.tv_in1k", "dogs", slice(13, 100, 20), 5_000_000),
}
MOST_IN_CLASS = 700


def photos(source: Path, classes: slice, folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    for number, name in enumerate(sorted(each.name for each in (source / "train").iterdir())[classes]):
        (own := folder / f"kind {number}").mkdir(parents=True)
        files = sorted(source.glob(f"*/{name}/*"))
        for index, file in enumerate(random.Random(0).sample(files, min(len(files), MOST_IN_CLASS))):
            shutil.copy(file, own / f"{index}{file.suffix}")
    return folder


def measure(job: Job, data: Path, out: Path) -> str:
    shutil.rmtree(out, ignore_errors=True)
    options = f"--pretrained --max-size {job.budget}B --precision int8 --image-size 128 --time {job.seconds}s --json"
    command = [sys.executable, "-m", "slimcut", "run", f"timm:{job.model}", *options.split()]
    start = time.monotonic()
    done = subprocess.run([*command, "--data", data, "--out", out], stdout=subprocess.PIPE)
    seconds, result = time.monotonic() - start, json.loads(done.stdout)
    before, after = (result[side]["accuracy"] for side in ("before", "after"))
    share = (out / "model.onnx").stat().st_size / job.budget
    return f"{result['images']} | {before:.1%} | {after:.1%} | {seconds:.0f} s | {share:.1%} | {done.returncode}"


if __name__ == "__main__":
    cifar, dogs, scratch = map(Path, sys.argv[1:4])
    print("| Job | Held-out images | Before | After | Time | Share of the size | Exit status |")
    for name in sys.argv[4:] or JOBS:
        job = JOBS[name]
        data = photos(cifar if job.source == "cifar" else dogs, job.classes, scratch / name / "photos")
        print(f"| {name} | {measure(job, data, scratch / name / 'out')} |", flush=True)
