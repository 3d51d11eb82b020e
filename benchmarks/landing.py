"""Where short default runs land against their budget, for three networks, two optimisers and two sizes of data set.

python -m benchmarks.landing CIFAR10_FOLDER [500|50000]
"""

import itertools
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from slimcut.loading import ModelOptions
from slimcut.result import as_json
from slimcut.workflow.commands.run import carry_out
from slimcut.workflow.config import Config, DataOptions

BUDGETS = {
    "vgg11-slim": {"max_size": "1MB"},
    "cifar-resnet20": {"max_macs": "30%"},
    "torchvision:mobilenet_v2": {"max_params": "10%"},
}
TIME = "70s"


def linked(source: Path, target: Path, count: int) -> str:
    """`count` training images, and 200 to report on."""
    for split, each in (("train", count // 10), ("test", 20)):
        for folder in (source / split).iterdir():
            (target / split / folder.name).mkdir(parents=True)
            for file in sorted(folder.iterdir())[:each]:
                (target / split / folder.name / file.name).symlink_to(file.resolve())
    return str(target)


if __name__ == "__main__":
    for count in map(int, sys.argv[2:] or (500, 50_000)):
        with TemporaryDirectory() as folder:
            data = linked(Path(sys.argv[1]), Path(folder, "data"), count)
            for (model, budget), optimizer in itertools.product(BUDGETS.items(), ("sgd", "adamw")):
                flags = {"time": TIME, "prune": budget, "train": {"optimizer": optimizer}}
                config = Config(
                    "run", ModelOptions(model), DataOptions(data), Path(folder, "out"), None, flags, 0, True
                )
                result = as_json(carry_out(config))
                [(metric, limit)], epochs = result["budget"].items(), result["stages"][0]["epochs"][-1]["epoch"]
                print(
                    f"{count} images, {model}, {optimizer}: {result['after'][metric] / limit:.1%} of the budget, "
                    f"{epochs:.2f} epochs, {result['after']['accuracy']:.1%}, {result['seconds']:.0f} s",
                    flush=True,
                )
