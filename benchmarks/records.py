"""Full-length runs on CIFAR-10 against published results. They are for a GPU, and resume if interrupted.

python -m benchmarks.records resnet56|vgg19 CIFAR10 OUT [MORE OPTIONS OF slimcut run]
"""

import json
import subprocess
import sys
from pathlib import Path

RECORDS = {
    "resnet56": (("cifar-resnet56", "--max-macs", f"{1 / 2.12:.3%}"), 0.9389),
    "vgg19": (("vgg19-slim", "--max-params", "880k"), 0.9404),
}


def command(name: str, data: object, out: object) -> list[object]:
    return [
        "run",
        *RECORDS[name][0],
        "--data",
        data,
        "--recipe",
        Path(__file__).with_name("full_length.toml"),
        "--out",
        out,
    ]


if __name__ == "__main__":
    name, data, out, *more = sys.argv[1:]
    subprocess.run([sys.executable, "-m", "slimcut", *command(name, data, out), *more], check=True)
    reached = json.loads(Path(out, "result.json").read_bytes())["after"]["accuracy"]
    print(f"accuracy: {reached:.2%}, against the published {RECORDS[name][1]:.2%}")
