import gc
import json
import math
import os
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.onnx._internal.exporter._registration import ONNXRegistry
from typer.testing import CliRunner

import slimcut.deploy  # noqa: F401 (it turns telemetry off before any test imports ONNX Runtime)
from slimcut.card import Card
from slimcut.cli.app import app
from slimcut.data.batches import Batches
from slimcut.data.sources import DEMO_DATA, open_data
from slimcut.tasks import Classify
from slimcut.training import loop

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
SMALL = "vgg:16,M,32,32"
QUICK = ("--epochs", 4, "--finetune-epochs", 3, "--batch-size", 16)
STAGED = (*QUICK, "--no-shrink")

if "PYTEST_XDIST_WORKER" in os.environ:  # one core for each worker, and for the processes that it starts
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

# For speed alone: torch spends half of each small export on rebuilding its table of operations, and tracing makes
# enough objects to keep the collector busy.
ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))
gc.set_threshold(100_000)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Three Fashion-MNIST classes as 16 px class folders: 100 training and 40 test images of each."""
    root = tmp_path_factory.mktemp("folders")
    sample = open_data(DEMO_DATA)
    for split, images, each in (("train", sample.train, 100), ("test", sample.test, 40)):
        for name in ("Bag", "Sneaker", "Trouser"):
            (root / split / name).mkdir(parents=True)
            for index in (images.labels == sample.classes.index(name)).nonzero()[:each, 0].tolist():
                Image.fromarray(images.pictures[index]).resize((16, 16)).save(root / split / name / f"{index}.png")
    return root


@pytest.fixture(scope="session")
def data(folders):
    dataset = open_data(str(folders))
    return Batches(dataset.train, Card(classes=dataset.classes, image_size=16, mean=(0.3,) * 3, std=(0.3,) * 3))


def train(model, data, course, keep=None):
    """As a classifier, with no augmentation that is not asked for. Returns the epochs."""
    schedule = course.schedule
    plain = {key: False for key in ("flip", "shift") if getattr(schedule, key) == "auto"}
    course = replace(course, schedule=replace(schedule, **plain))
    return loop.train(model, Classify(), data, data.drawn(2), course, keep=keep)[0]


@pytest.fixture(scope="session")
def cli():
    """Run a command, require its exit status, and return its result, with `.json` parsed if asked for."""

    def invoke(*arguments, status=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code in (status if isinstance(status, tuple) else (status,)), result.output
        if "--json" in arguments and result.stdout:
            result.json = json.loads(result.stdout)
        return result

    return invoke


@pytest.fixture(scope="session")
def finished(cli, folders, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    return out, cli("run", SMALL, "--data", folders, "--max-size", "30kB", *STAGED, "--out", out, "--json")


@pytest.fixture(scope="session")
def trained_file(finished):
    """SMALL at full width, trained on `folders`."""
    return finished[0] / "stages" / "sparse.safetensors"


@pytest.fixture
def every_step(monkeypatch):
    """A checkpoint after each one."""
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "_CHECKPOINT_SHARE", math.inf)


def fail_after(monkeypatch, owner, name, calls, error):
    real, counter = getattr(owner, name), count()

    def failing(*arguments):
        if next(counter) == calls:
            raise error
        return real(*arguments)

    monkeypatch.setattr(owner, name, failing)
