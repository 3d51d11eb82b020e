import pytest
import torch

import slimcut
from slimcut.card import card_of
from slimcut.tasks.detect.distance import DetectionDistance
from slimcut.yolo import Head
from tests.conftest import FIXTURES
from tests.yolo.conftest import open_in_ultralytics

DISTANCE = DetectionDistance(head=Head("detect", (8,)), weights=(1.0, 1.0))


def anchors(count, box=(30, 30, 20, 20), chances=(0.9, 0)):
    """One image, with one object at its first anchor."""
    values = torch.tensor([10.0, 10, 8, 8, 0, 0])[None, :, None].repeat(1, 1, count)
    values[0, :, 0] = torch.tensor([*box, *chances])
    return [values]


def test_a_box_counts_only_where_there_is_an_object_and_against_its_own_size():
    [moved] = anchors(64)
    moved[0, :4, 1:] += 50
    assert DISTANCE(anchors(64), [moved]) == 0
    small, large = (
        DISTANCE(anchors(64, (30, 30, side, side)), anchors(64, (33, 30, side, side))) for side in (10, 100)
    )
    assert small > 20 * large > 0


def test_objects_are_compared_across_input_sizes():
    assert DISTANCE.between([anchors(64)], [anchors(16, (15, 15, 10, 10))]) == pytest.approx(0)
    assert 0 < DISTANCE.between([anchors(64)], [anchors(16, (16, 15, 10, 10))]) < 0.5
    assert DISTANCE.between([anchors(64)], [anchors(16, (15, 15, 10, 10), (0, 0.9))]) == pytest.approx(1)


def test_version_7_holds_a_detector(tmp_path):
    model = slimcut.load(FIXTURES / "format-7.safetensors")
    assert (card_of(model).head.strides, card_of(model).classes) == ((8,), ("cat", "dog"))
    slimcut.save(model, tmp_path / "model.pt")
    images = torch.rand(1, 3, 32, 32)
    assert torch.allclose(open_in_ultralytics(tmp_path / "model.pt").model(images)[0], model(images)[0], atol=0.02)
