"""Boxes, with any masks, keypoints or angles, as Ultralytics' detectors give them."""

from slimcut.tasks.detect.task import Detect

__all__ = ["Detect"]
