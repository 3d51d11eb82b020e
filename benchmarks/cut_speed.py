"""The time and memory of ResNet-18's cut to half its parameters, beside another revision's and a plain forward pass.

python -m benchmarks.cut_speed IMAGENET_SAMPLE SCRATCH [SRC FOLDER OF ANOTHER REVISION]
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

MODEL, IMAGES, BATCH = "timm:resnet18.tv_in1k", 900, 20


def forward_pass() -> float:
    """Seconds for the calibration images, in float32 and channels_last."""
    import torch  # only now, since a child's peak memory starts at its parent's

    import slimcut

    model = slimcut.create_model(MODEL).to(memory_format=torch.channels_last)
    images = torch.randn(BATCH, 3, 224, 224)
    with torch.no_grad():
        model(images)
        start = time.perf_counter()
        for _ in range(IMAGES // BATCH):
            model(images)
    return time.perf_counter() - start


def run(data: str, out: str, source: str | None) -> tuple[float, str]:
    """The cut's seconds, and the other figures in words."""
    options = ("--pretrained", "--data", data, "--max-params", "50%", "--time", "0", "--out", out, "--overwrite")
    environment = {**os.environ, **({"PYTHONPATH": source} if source else {})}
    child = subprocess.Popen([sys.executable, "-m", "slimcut", "run", MODEL, *options], env=environment)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("The run failed.")
    result = json.loads(Path(out, "result.json").read_bytes())
    figures = (
        f"{result['seconds']:.0f} s in all, {usage.ru_maxrss * 1024 / 1e9:.2f} GB, {result['after']['accuracy']:.2%}"
    )
    return result["stages"][0]["seconds"], figures


if __name__ == "__main__":
    data, scratch, *others = sys.argv[1:]
    runs = {
        source or "this revision": run(data, f"{scratch}/{at}", source) for at, source in enumerate([None, *others])
    }
    one = forward_pass()
    for name, (seconds, figures) in runs.items():
        print(f"{name}: the cut takes {seconds:.1f} s, or {seconds / one:.1f} passes of {one:.1f} s; {figures}")
