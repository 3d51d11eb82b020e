"""Run commands once each, and keep what they measured for as long as the code and the machine stay the same."""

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
    repeated: bool = False  # however long it takes, since it is compared with a close rival


def _digest(*parts):
    return hashlib.sha256(b"".join(parts)).hexdigest()[:12]


def revision():
    """Of the product. Docs, tests and the choice of tables may change meanwhile."""
    files = [*ROOT.glob("src/slimcut/**/*.py"), *ROOT.glob("src/slimcut/**/*.toml")]
    return _digest(*(each.read_bytes() for each in sorted(files)))


def source(module):
    """Of a benchmark and of those that it imports; empty for any other module."""
    script = ROOT / f"{module.replace('.', '/')}.py"
    text = script.read_bytes() if script.exists() else b""
    return text + b"".join(source(each.decode()) for each in re.findall(rb"^from (benchmarks\.\w+)", text, re.M))


def cores():
    return len(os.sched_getaffinity(0))


def machine():
    described = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", described)
    vectors = next(
        (title for flag, title in (("avx512f", " with AVX-512"), ("avx2", " with AVX2")) if flag in described), ""
    )
    return f"{cores()} core{'s' * (cores() > 1)} of {name[1] if name else os.uname().machine}{vectors}"


class Ledger:
    """Several processes may share one. An interrupted slimcut command resumes in its folder."""

    def __init__(self, folder, data):
        self._revision, self._data = revision(), data
        self._folder = Path(folder, self._revision, machine().replace(" ", "-"))

    def _place(self, run, seed):
        return self._folder / f"{_digest(repr(run).encode(), source(run.command.split()[0]))}-{seed}"

    def found(self, run):
        """The figures of each seed, or None until all are there."""
        paths = [self._place(run, seed).with_suffix(".json") for seed in range(SEEDS)]
        known = [json.loads(each.read_bytes()) for each in paths if each.exists()]
        once = known and known[0]["minutes"] >= SHORT / 60 and not run.repeated
        return known if once or len(known) == SEEDS else None

    def measure(self, run):
        """Raises filelock's Timeout if another process is at this run, or at the one that it needs."""
        if run.after:
            self.measure(run.after)
        self._folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self._place(run, 0).with_suffix(".lock"), blocking=False):
            for seed in range(SEEDS):
                if not self.found(run) and not (path := self._place(run, seed).with_suffix(".json")).exists():
                    figures = self._figures(run, seed)
                    if revision() != self._revision:
                        raise SystemExit("The code has changed meanwhile. Run the driver from a copy of it.")
                    path.with_suffix(".partial").write_text(json.dumps(figures))
                    path.with_suffix(".partial").replace(path)

    def _figures(self, run, seed):
        places = {"data": self._data, "out": self._place(run, seed), "after": run.after and self._place(run.after, 0)}
        words = [each.format(seed=seed, **places) for each in shlex.split(run.command)]
        words += [] if run.prints else ["--seed", str(seed), "--json", "--overwrite"]
        print(shlex.join(words), file=sys.stderr)
        settings = {"PYTHONPATH": os.pathsep.join(map(str, (ROOT / "src", ROOT))), "OMP_NUM_THREADS": str(cores())}
        start = time.monotonic()
        with subprocess.Popen(
            [sys.executable, "-m", *words], stdout=subprocess.PIPE, text=True, env=os.environ | settings
        ) as child:
            output, (_, status, usage) = child.stdout.read(), os.wait4(child.pid, 0)
        places["out"].with_suffix(".txt").write_text(output)
        status = os.waitstatus_to_exitcode(status)
        if status and (run.prints or status != 1 or not output):  # a goal that is not met is a figure too
            raise SystemExit(f"That command failed with status {status}.")
        figures = {"minutes": (time.monotonic() - start) / 60, "gigabytes": usage.ru_maxrss * 1024 / 1e9}
        if run.prints:
            numbers = re.search(run.prints, output, re.DOTALL).groupdict()
            return figures | {name: float(each) for name, each in numbers.items()}
        result = json.loads(output)
        return figures | _of_result(result) | {"minutes": max(figures["minutes"], result["seconds"] / 60)}  # if resumed


def _of_result(result):
    before, after = result["before"], result["after"]
    figures = {"before": 100 * before["score"], "score": 100 * after["score"], "met": result["met"]}
    figures |= {"megabytes": after["bytes"] / 1e6, "million_macs": after["macs"] / 1e6}
    figures["epochs"] = sum(stage["epochs"][-1]["epoch"] for stage in result["stages"] if stage.get("epochs"))
    return figures | {f"{key}_share": 100 * after[key] / before[key] for key in ("macs", "bytes", "latency_ms")}
