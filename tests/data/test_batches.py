import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image

import slimcut
from slimcut.card import Card, card_of
from slimcut.data import batches
from slimcut.data.batches import Batches
from slimcut.data.images import Images, decode_all
from slimcut.data.sources import open_data

CARD = Card(image_size=16, mean=(0.5, 0.4, 0.3), std=(0.2, 0.25, 0.5))


@pytest.fixture
def copied(folders, tmp_path):
    return shutil.copytree(folders, tmp_path / "data")


def joined(served):
    return [torch.cat(part) for part in zip(*served, strict=True)]


def test_held_out_images_are_stratified_and_apart_from_the_other_splits(folders):
    dataset = open_data(str(folders))
    training, validation = dataset.for_training()
    assert validation.labels.bincount().tolist() == [10, 10, 10]
    assert sorted([*training.pictures, *validation.pictures]) == sorted(dataset.train.pictures)
    assert dataset.reported == ("test", dataset.test)


def test_val_guides_decisions_only_when_test_is_there_to_report(copied):
    (copied / "test").rename(copied / "Valid")
    dataset = open_data(str(copied))
    assert dataset.reported[1] is dataset.val
    assert set(dataset.for_training()[1].pictures) < set(dataset.train.pictures)
    shutil.copytree(copied / "Valid", copied / "test")
    dataset = open_data(str(copied))
    assert dataset.reported[1] is dataset.test
    assert dataset.for_training()[1] is dataset.val


def test_pixels_are_normalised_as_torchvision_does(folders):
    transforms = torchvision.transforms
    reference = torchvision.datasets.ImageFolder(
        folders / "test", transforms.Compose([transforms.ToTensor(), transforms.Normalize(CARD.mean, CARD.std)])
    )
    images, labels = joined(Batches(open_data(str(folders)).test, CARD).in_order())
    torch.testing.assert_close(images, torch.stack([image for image, _ in reference]))
    assert labels.tolist() == reference.targets


@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_a_pretrained_models_images_are_prepared_as_its_library_does(library, tmp_path, monkeypatch):
    create = timm.create_model  # with the real configuration, but no download
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: create(name))
    monkeypatch.setattr(torchvision.models, "get_model", lambda name, weights: torchvision.models.squeezenet1_1())
    model = slimcut.create_model(
        f"{library}:{'mobilenetv2_100.ra_in1k' if library == 'timm' else 'resnet50'}", pretrained=True
    )
    theirs = torchvision.models.ResNet50_Weights.DEFAULT.transforms()
    if library == "timm":
        theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    coarse = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8))
    photo, prepared = (np.asarray(coarse.resize(size, Image.Resampling.BICUBIC)) for size in ((768, 384), (224, 224)))
    card = card_of(model)
    ours = next(Batches(Images([photo, prepared], torch.zeros(2)), card).in_order())[0]
    assert (ours[0] - theirs(Image.fromarray(photo))).abs().mean() < 0.01
    plain = torchvision.transforms.functional.to_tensor(prepared.copy())
    torch.testing.assert_close(ours[1], torchvision.transforms.functional.normalize(plain, card.mean, card.std))


def test_streaming_serves_what_memory_does(folders, monkeypatch):
    images = open_data(str(folders)).train
    served = []
    for limit in (batches.MEMORY_LIMIT, 0):
        monkeypatch.setattr(batches, "MEMORY_LIMIT", limit)
        source = Batches(images, CARD)
        assert (source._pixels is None) == (limit == 0)
        torch.manual_seed(0)
        served.append(joined(source.shuffled(64, flip=True, shift=0.125)) + joined(source.in_order()))
    assert all(map(torch.equal, *served))


def test_augmentation_shifts_and_flips_each_image_on_its_own():
    dot = np.zeros((9, 9), np.uint8)
    dot[4, 2] = 255
    source = Batches(Images([dot] * 400, torch.zeros(400).long()), Card(image_size=9, mean=(0,), std=(1,)))
    places = {tuple(each) for each in next(source.shuffled(400, True, 0.1))[0].nonzero()[:, 2:].tolist()}
    assert places == {(row, column) for row in (3, 4, 5) for column in (1, 2, 3, 5, 6, 7)}


def test_a_seeded_epoch_is_the_same_in_parts_and_from_its_middle(folders):
    epoch = partial(Batches(open_data(str(folders)).train, CARD).shuffled, 63, True, 0.125, seed=1)
    whole = list(epoch())
    assert all(map(torch.equal, joined(epoch(skip=2)), joined(whole[2:])))
    halves = [half for pair in zip(epoch(part=(0, 2)), epoch(part=(1, 2)), strict=True) for half in pair]
    assert all(map(torch.equal, joined(halves), joined(whole)))


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_comes_through_torchvision(name, monkeypatch, tmp_path):
    """The download is replaced by small batch files in the published layout; torchvision's reader is the real one."""
    import pickle

    reader = getattr(torchvision.datasets, name.upper())
    folder = tmp_path / "hub" / "datasets" / reader.base_folder
    folder.mkdir(parents=True)
    planes = np.repeat(np.array([[10, 20, 30]] * 2, np.uint8), 1024, axis=1)
    for file, _ in (*reader.train_list, *reader.test_list):
        (folder / file).write_bytes(pickle.dumps({"data": planes, "labels": [0, 1]}))
    (folder / reader.meta["filename"]).write_bytes(pickle.dumps({reader.meta["key"]: ["ant", "bee"]}))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
    dataset = open_data(name)
    assert (dataset.classes, dataset.test.labels.tolist()) == (("ant", "bee"), [0, 1])
    assert decode_all(dataset.train.pictures[:1], replace(CARD, image_size=32))[0, 5, 5].tolist() == [10, 20, 30]
