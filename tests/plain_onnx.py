"""Score an ONNX file as a user would, with none of slimcut's code."""

import json

import numpy as np
import onnxruntime
from PIL import Image


def onnx_accuracy(file, split):
    """For images that already have the model's size."""
    session = onnxruntime.InferenceSession(file)
    card = json.loads(session.get_modelmeta().custom_metadata_map["slimcut"])
    hits = []
    for label, name in enumerate(card["classes"]):
        pixels = np.stack([np.asarray(Image.open(path).convert("RGB")) for path in (split / name).iterdir()])
        images = ((pixels / 255 - card["mean"]) / card["std"]).astype(np.float32).transpose(0, 3, 1, 2)
        hits += list(session.run(None, {"input": images})[0].argmax(1) == label)
    return float(np.mean(hits)), len(hits)
