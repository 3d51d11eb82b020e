"""Time the cuts in this folder on this device, and write profile.json. It needs Python, NumPy and the runtime.

    python probe.py [--threads N] [--out FILE]

Take that file back, and give it to slimcut as --profile. Keep the device otherwise idle meanwhile.
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import runpy
import statistics
import sys
import time
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

_ROUNDS, _SECONDS, _CALLS = 5, 0.06, 3  # in a round, each cut runs for that long and that often


def _milliseconds(call: Any) -> float:
    call()
    end, times = time.perf_counter() + _SECONDS, list[float]()
    while len(times) < _CALLS or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def main() -> None:
    folder = Path(__file__).resolve().parent
    plan, runners = json.loads((folder / "probe.json").read_bytes()), runpy.run_path(str(folder / "runners.py"))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=plan["threads"] or cores, help="as your program will use")
    parser.add_argument("--out", type=Path, default=folder / "profile.json")
    given = parser.parse_args()
    if given.threads < 1 or not given.out.parent.is_dir():
        parser.error("--threads is 1 or more, and --out a file in a folder that exists")
    if given.out.exists() and not (given.out.is_file() and given.out.read_bytes().startswith(b'{"slimcut_profile"')):
        parser.error(f"{given.out} exists and is no profile. Give another --out")
    cuts, times = plan["cuts"], dict[int, list[float]]()
    with zipfile.ZipFile(folder / "cuts.zip") as archive:
        for turn in range(_ROUNDS):  # they take turns, so that a device that warms up slows them alike
            print(f"Round {turn + 1} of {_ROUNDS}...", file=sys.stderr)
            for number, cut in enumerate(cuts):
                files = {suffix: archive.read(f"{number}{suffix}") for suffix in plan["suffixes"]}
                try:
                    bind = runners["OPENERS"][plan["runtime"]](files, given.threads, cut["precision"])
                except ImportError as error:
                    sys.exit(f"Install {plan['runtime']} on this device first ({error}).")
                size = plan["batch"] if plan["runtime"] == "onnxruntime" else 1  # the others take one image a call
                images = np.random.default_rng(0).standard_normal((size, *cut["input"]), np.float32)
                times.setdefault(number, []).append(_milliseconds(bind([images])) * plan["batch"] / size)
    found = {
        "slimcut_profile": plan["version"],
        "device": f"{platform.system()} {platform.machine()}",
        "threads": given.threads,
        "vector_floats": runners["vector_floats"](),
        "ms": [statistics.median(each) for each in times.values()],
        "plan": plan,
    }
    given.out.write_text(json.dumps(found))
    print(f"Wrote {given.out}. The uncut model takes {found['ms'][1]:.3g} ms on {given.threads} thread(s).")


if __name__ == "__main__":
    main()
