"""Start-up time and peak memory on a folder of 50,000 small images and on one of 500,000.

python -m benchmarks.large_folder SCRATCH_FOLDER

The folders have no split, which is the slower case, and are made on the first run: the larger takes about 2 GB.
Both are read from disk, not from the page cache. Start-up ends when the first training stage is announced.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = 100


def make(folder: Path, count: int) -> None:
    """Coarse noise at 32 px, so that no two files are the same."""
    rng = np.random.default_rng(0)
    for label in range(CLASSES):
        (folder / str(label)).mkdir(parents=True)
        for number, pixels in enumerate(rng.integers(256, size=(count // CLASSES, 4, 4, 3), dtype=np.uint8)):
            Image.fromarray(pixels).resize((32, 32)).save(folder / str(label) / f"{number}.jpg")


def uncache(folder: Path) -> None:
    """Or the small folder would be read from memory and the large one from disk."""
    os.sync()
    for path in folder.glob("*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(folder: Path) -> None:
    arguments = ["train", "vgg:8,M,16", "--data", folder, "--epochs", "1", "--out", f"{folder}-out", "--overwrite"]
    start = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-m", "slimcut", *arguments], stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True
    )
    [ready] = [time.monotonic() - start for line in process.stderr if line.startswith("Estimated time")]
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    memory = usage.ru_maxrss * 1024 / 1e9  # KiB on Linux
    print(f"{folder.name}: start-up {ready:.0f} s, peak over one epoch {memory:.2f} GB", flush=True)


if __name__ == "__main__":
    for count in (50_000, 500_000):
        folder = Path(sys.argv[1], str(count))
        if not folder.exists():
            make(folder, count)
        uncache(folder)
        measure(folder)
