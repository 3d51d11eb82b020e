"""Run commands once each, and keep what they measured for as long as the code stays the same."""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).parents[2]
SEEDS, SHORT = 3, 300  # for a command that takes under so many seconds


@dataclass(frozen=True)
class Run:
    """Arguments of `python -m`. {data} is the data's folder, {out} its own, and {after} that of the run it needs."""

    command: str
    prints: str | None = None  # a pattern with named numbers; without one, it takes --seed and --json as slimcut does
    after: "Run | None" = None


def revision(root=ROOT):
    """Of all that a figure depends on. Docs, tests and the choice of tables may change meanwhile."""
    files = [*root.glob("src/slimcut/**/*.py"), *root.glob("src/slimcut/**/*.toml"), *root.glob("benchmarks/*.py")]
    return hashlib.sha256(b"".join(each.read_bytes() for each in sorted(files))).hexdigest()[:12]


class Ledger:
    """Several processes may share one. An interrupted slimcut command resumes in its folder."""

    def __init__(self, folder, data):
        self._revision, self._data = revision(), data
        self._folder = Path(folder, self._revision)

    def _place(self, run, seed):
        return self._folder / f"{hashlib.sha256(repr(run).encode()).hexdigest()[:12]}-{seed}"

    def found(self, run):
        """The figures of each seed, or None until all are there."""
        paths = [self._place(run, seed).with_suffix(".json") for seed in range(SEEDS)]
        known = [json.loads(each.read_bytes()) for each in paths if each.exists()]
        enough = known and (len(known) == SEEDS or run.prints or known[0]["minutes"] >= SHORT / 60)
        return known if enough else None

    def measure(self, run):
        if run.after:
            self.measure(run.after)
        self._folder.mkdir(parents=True, exist_ok=True)
        for seed in range(SEEDS):
            with FileLock(self._place(run, seed).with_suffix(".lock")):
                if not self.found(run) and not (path := self._place(run, seed).with_suffix(".json")).exists():
                    figures = self._figures(run, seed)
                    if revision() != self._revision:
                        raise SystemExit("The code has changed meanwhile. Run the driver from a copy of it.")
                    path.with_suffix(".partial").write_text(json.dumps(figures))
                    path.with_suffix(".partial").replace(path)

    def _figures(self, run, seed):
        places = {"data": self._data, "out": self._place(run, seed), "after": run.after and self._place(run.after, 0)}
        words = [each.format(**places) for each in shlex.split(run.command)]
        words += [] if run.prints else ["--seed", str(seed), "--json", "--overwrite"]
        print(shlex.join(words), file=sys.stderr)
        start, path = time.monotonic(), os.pathsep.join(map(str, (ROOT / "src", ROOT)))
        with subprocess.Popen(
            [sys.executable, "-m", *words], stdout=subprocess.PIPE, text=True, env=os.environ | {"PYTHONPATH": path}
        ) as child:
            output, (_, status, usage) = child.stdout.read(), os.wait4(child.pid, 0)
        if os.waitstatus_to_exitcode(status) not in (
            0,
            0 if run.prints else 1,
        ):  # a goal that is not met is a figure too
            raise SystemExit(f"That command failed with status {os.waitstatus_to_exitcode(status)}.")
        figures = {"minutes": (time.monotonic() - start) / 60, "gigabytes": usage.ru_maxrss * 1024 / 1e9}
        if run.prints:
            return figures | {
                name: float(each) for name, each in re.search(run.prints, output, re.DOTALL).groupdict().items()
            }
        result = json.loads(output)
        before, after = result["before"], result["after"]
        figures["minutes"] = max(figures["minutes"], result["seconds"] / 60)  # which counts earlier attempts too
        figures |= {"before": 100 * before["score"], "score": 100 * after["score"], "met": result["met"]}
        figures |= {"megabytes": after["bytes"] / 1e6, "million_macs": after["macs"] / 1e6}
        return figures | {f"{key}_share": 100 * after[key] / before[key] for key in ("macs", "bytes", "latency_ms")}
