"""Run any slimcut command, and print its time and peak memory as seen from outside.

python -m benchmarks.timed run MODEL --data DIR ...
"""

import resource
import subprocess
import sys
import time
from collections.abc import Iterable


def run_timed(arguments: Iterable[object]) -> None:
    start = time.monotonic()
    subprocess.run([sys.executable, "-m", "slimcut", *map(str, arguments)], check=True)
    print(f"minutes: {(time.monotonic() - start) / 60:.2f}")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9:.2f} GB")  # KiB on Linux


if __name__ == "__main__":
    run_timed(sys.argv[1:])
