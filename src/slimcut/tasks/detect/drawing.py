"""Draw objects on the image that the model saw."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from slimcut.tasks.segment import colour_of
from slimcut.yolo import ultralytics

_SEEN = 0.5  # the least probability of a keypoint that is drawn


def corners_of(boxes: torch.Tensor) -> torch.Tensor:
    """Four for each box, from its left, top, right and bottom, or from its centre, sides and angle."""
    if boxes.shape[1] == 5:
        corners: torch.Tensor = ultralytics("utils.ops").xywhr2xyxyxyxy(boxes)
        return corners
    return boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].view(-1, 4, 2)


def drawn(pixels: torch.Tensor, objects: dict[str, Any], names: Sequence[str]) -> Image.Image:
    """`pixels` are CHW, from 0 to 255, and `objects` are as Ultralytics' validator holds them."""
    canvas = pixels.expand(3, -1, -1).permute(1, 2, 0).float().cpu().numpy().copy()
    classes = objects["cls"].long().tolist()
    for label, mask in zip(classes, objects.get("masks", ()), strict=False):
        inside = np.asarray(Image.fromarray(mask.bool().cpu().numpy()).resize(canvas.shape[1::-1]))
        canvas[inside] = (canvas[inside] + colour_of(label + 1)) / 2
    picture = Image.fromarray(canvas.round().clip(0, 255).astype(np.uint8))
    pen, width = ImageDraw.Draw(picture), math.ceil(max(picture.size) / 200)
    font = ImageFont.load_default(6 * width + 1)
    for at, corners in reversed(list(enumerate(corners_of(objects["bboxes"]).tolist()))):
        label, colour = classes[at], colour_of(classes[at] + 1)
        pen.line([*map(tuple, corners), tuple(corners[0])], colour, width)
        for x, y, *chance in objects["keypoints"][at].tolist() if "keypoints" in objects else ():
            if not chance or chance[0] > _SEEN:
                pen.circle((x, y), width, colour, "white")
        name = names[label] if names[label].isascii() and names[label].isprintable() else f"#{label}"  # for the font
        text = name + (f" {objects['conf'][at]:.0%}" if "conf" in objects else "")
        left, top = (max(0, min(each)) for each in zip(*corners, strict=True))
        top = max(0, top - 6 * width - 2)  # above it, so as not to hide a small object
        pen.rectangle(pen.textbbox((left, top), text, font), colour)
        pen.text((left, top), text, "black", font)
    return picture
