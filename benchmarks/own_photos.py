"""A user's first job: `slimcut run` on a few folders of photos, with no split and with names that no model knows.

python -m benchmarks.own_photos SOURCE FIRST:STOP:STEP OUT MODEL [MORE OPTIONS OF slimcut run]

The slice picks from SOURCE's sorted classes.
"""

import random
import shutil
import subprocess
import sys
from pathlib import Path

MOST_IN_CLASS = 700


def copy_photos(source: Path, classes: slice, folder: Path) -> None:
    for number, name in enumerate(sorted(each.name for each in (source / "train").iterdir())[classes]):
        (own := folder / f"kind {number}").mkdir(parents=True, exist_ok=True)
        files = sorted(source.glob(f"*/{name}/*"))
        for index, file in enumerate(random.Random(0).sample(files, min(len(files), MOST_IN_CLASS))):
            shutil.copy(file, own / f"{index}{file.suffix}")


if __name__ == "__main__":
    source, classes, out, *more = sys.argv[1:]
    copy_photos(Path(source), slice(*map(int, classes.split(":"))), photos := Path(out, "photos"))
    command = [sys.executable, "-m", "slimcut", "run", *more, "--data", photos, "--out", Path(out, "run")]
    sys.exit(subprocess.run(command, check=False).returncode)
