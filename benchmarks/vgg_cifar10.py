"""The headline run, timed from outside and scored without slimcut's own code.

python -m benchmarks.vgg_cifar10 CIFAR10_FOLDER OUT [TIME]
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

from benchmarks.timed import run_timed


def onnx_accuracy(file: Path, split: Path) -> tuple[float, int]:
    """For images that already have the model's size."""
    session = onnxruntime.InferenceSession(file)
    card = json.loads(session.get_modelmeta().custom_metadata_map["slimcut"])
    hits = []
    for label, name in enumerate(card["classes"]):
        pixels = np.stack([np.asarray(Image.open(path).convert("RGB")) for path in (split / name).iterdir()])
        images = ((pixels / 255 - card["mean"]) / card["std"]).astype(np.float32).transpose(0, 3, 1, 2)
        hits += list(session.run(None, {"input": images})[0].argmax(1) == label)
    return float(np.mean(hits)), len(hits)


if __name__ == "__main__":
    data, out = map(Path, sys.argv[1:3])
    time = sys.argv[3] if len(sys.argv) > 3 else "60m"
    command = ["run", "vgg11-slim", "--data", data, "--max-size", "3MB", "--time", time, "--out", out]
    run_timed(command)
    for name in ("model.safetensors", "model.onnx"):
        print(f"{name}: {(out / name).stat().st_size:,} bytes")
    print("accuracy: {:.2%} on {:,} images".format(*onnx_accuracy(out / "model.onnx", data / "test")))
