"""Distortion and self-distillation, in a classifier's long runs from scratch."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import slimcut
from slimcut.augmentation import distorted
from slimcut.errors import SlimcutError
from slimcut.tasks import Classify
from slimcut.training import loop, regularising
from slimcut.training.packing import pack, unpack
from slimcut.training.regularising import regulariser_for
from slimcut.training.team import ALONE
from slimcut.workflow.recipe import load_recipe
from tests.conftest import SMALL

DEFAULT = load_recipe(None, {}).train


class Subclass(Classify):
    pass


def settings(data, schedule=DEFAULT, epochs=100, task=Classify):
    found = regulariser_for(task(), data, schedule, epochs, ALONE)
    return found and (found.distort, found.phase(0.5).recalled)


def test_only_a_long_run_from_scratch_gets_either(data, monkeypatch):
    assert [settings(data, epochs=each) for each in (15, 22.5, 300)] == [None, (0.5, 0.25), (1, 0.5)]
    assert settings(data, replace(DEFAULT, shift=0)) == (0, 0.5)
    assert settings(data, replace(DEFAULT, distort=2), epochs=1) == (2, 0)
    others = (
        load_recipe(None, {}, ["trained"]),
        *(load_recipe(each, {}) for each in ("vgg-cifar10", "resnet18-imagenet100")),
    )
    assert not any(settings(data, each) for recipe in others for each in (recipe.train, recipe.finetune))
    assert not settings(data, task=Subclass)
    monkeypatch.setattr(regularising, "_MOST_SCORES", 3 * len(data) - 1)
    assert settings(data) == (1, 0)


@pytest.mark.parametrize("wrong", [{"distort": 3.5}, {"distort": -1}, {"self_distill": 1}])
def test_a_strength_that_would_destroy_the_training_is_refused(wrong):
    with pytest.raises(SlimcutError, match=next(iter(wrong))):
        load_recipe(None, {"train": wrong})


@pytest.mark.parametrize("shape", [(5, 3, 12, 40), (2, 1, 9, 9)])
def test_distortion_spares_images_of_no_strength_and_is_the_same_in_any_units(shape):
    images, strengths = torch.rand(shape), (torch.arange(shape[0]) > 0).float()
    plain, scaled = (
        distorted(each, strengths, torch.Generator().manual_seed(0)) for each in (images, 255 * images - 9)
    )
    torch.testing.assert_close(plain[0], images[0], atol=1e-4, rtol=0)
    assert (plain - images)[1:].abs().amax((1, 2, 3)).min() > 0.01
    torch.testing.assert_close(scaled, 255 * plain - 9, atol=1e-2, rtol=0)


def test_each_image_gets_its_own_answers_and_a_resumed_run_the_same_weights(data, every_step):
    schedule = replace(DEFAULT, epochs=5, batch_size=32, l1=0.0)
    course, kept = loop.Course(schedule, epochs=100), []
    model = slimcut.create_model(SMALL)
    model.classifier = torch.nn.Linear(model.classifier.in_features, 3)
    resumed, plain = copy.deepcopy(model), copy.deepcopy(model)
    history, _ = loop.train(model, Classify(), data, data, course, keep=lambda state: kept.append(pack(state)))
    assert history[-1].undistorted == []
    assert (unpack(kept[-1])["answers"].argmax(1) == data.images.labels).float().mean() > 0.9
    loop.train(resumed, Classify(), data, data, replace(course, resume=unpack(kept[30])))
    loop.train(plain, Classify(), data, data, replace(course, schedule=replace(schedule, self_distill=0)))
    assert all(map(torch.equal, model.state_dict().values(), resumed.state_dict().values()))
    assert not torch.equal(model.classifier.weight, plain.classifier.weight)


@pytest.mark.parametrize("kinds", [((9, 200), (11, 200)), ((10, 185), (10, 200))], ids=["size", "brightness"])
def test_classes_that_differ_by_what_a_distortion_changes_are_spared(cli, tmp_path, kinds):
    rng = np.random.default_rng(0)
    for name, (side, grey) in zip("abc", (*kinds, (3, 255)), strict=True):
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(120):
            image, (x, y) = Image.fromarray(rng.integers(60, size=(24, 24), dtype=np.uint8)), rng.integers(4, 9, 2)
            ImageDraw.Draw(image).rectangle([x, y, x + side, y + side], grey)
            image.save(tmp_path / "data" / name / f"{number}.png")
    options = "--data", tmp_path / "data", "--epochs", 30, "--l1", 0, "--out", tmp_path / "out", "--json"
    result = cli("train", "vgg:8,M,16,M,16", *options).json
    assert result["after"]["accuracy"] > 0.95
    assert result["stages"][0]["epochs"][-1]["undistorted"] == [0, 1, 2]
