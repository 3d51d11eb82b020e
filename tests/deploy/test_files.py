"""The saved-model format, weight files and ONNX export."""

import json
import random
import subprocess
import sys

import onnx
import onnxruntime
import pytest
import timm
import torch
import torchvision
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import slimcut
from slimcut.card import Card, card_of
from slimcut.deploy import checkpoint
from slimcut.deploy.checkpoint import serialise
from tests.conftest import FIXTURES
from tests.oracles import assert_same_outputs, enliven
from tests.patterns import PATTERNS, Net

EXAMPLE = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def saved(tmp_path):
    small = slimcut.prune(enliven(slimcut.create_model("vgg:8,M,16"), EXAMPLE), EXAMPLE, ratio=0.5).model
    slimcut.save(small, tmp_path / "m.safetensors", classes=["猫", *"bcdefghij"])
    return tmp_path / "m.safetensors"


def test_several_rounds_reload_in_a_fresh_process_without_pickle(tmp_path):
    model = enliven(slimcut.create_model("cifar-resnet20"), EXAMPLE)
    for ratio in (0.3, 0.2, 0.2):
        slimcut.save(slimcut.prune(model, EXAMPLE, ratio=ratio).model, tmp_path / "m.safetensors")
        model = slimcut.load(tmp_path / "m.safetensors")
    save_file({"images": EXAMPLE, "logits": model(EXAMPLE).detach()}, tmp_path / "expected")
    script = """
import pickle, torch, slimcut, safetensors.torch
load = slimcut.load
torch.load = pickle.load = pickle.loads = None
expected = safetensors.torch.load_file("expected")
torch.testing.assert_close(load("m.safetensors")(expected["images"]), expected["logits"])
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    "name", ["grouped conv", "depthwise multiplier", "sizes in a list attribute", "shared weights"]
)
def test_plans_compose_over_rounds(name, tmp_path):
    example = PATTERNS[name].example()
    model = enliven(PATTERNS[name].build(), example).to(memory_format=torch.channels_last)
    for _ in range(2):
        model = slimcut.prune(model, example, ratio=0.3, scope="layer").model
    slimcut.save(model, tmp_path / "m.safetensors")
    assert_same_outputs(slimcut.load(tmp_path / "m.safetensors", PATTERNS[name].build()), model, example)


@pytest.mark.parametrize(
    ("version", "resizing"),
    [(1, (1.0, "bilinear")), (2, (0.875, "bicubic")), (3, (0.875, "bicubic")), (4, (0.875, "bicubic"))],
)
def test_every_released_version_still_opens(version, resizing):
    model = slimcut.load(FIXTURES / f"format-{version}.safetensors")
    assert (card_of(model).crop, card_of(model).interpolation) == resizing
    assert card_of(model).classes == ("cat", "dog", "eel")
    colours = ("stretch", {"uint16": (0, 4095)}, 255) if version == 4 else ("crop", {"uint16": (0, 65535)}, None)
    assert (card_of(model).resize, card_of(model).pixel_ranges, card_of(model).background) == colours
    assert [model.features[index].out_channels for index in (0, 4)] == [4, 6]
    expected = json.loads((FIXTURES / "format-1.json").read_text())
    torch.testing.assert_close(
        model(torch.linspace(-1, 1, 192).view(1, 3, 8, 8))[0],
        torch.tensor(expected),
        **({"atol": 2e-3, "rtol": 0} if version == 3 else {}),
    )  # that one is fp16


def test_version_5_holds_a_segmenters_task_and_shape():
    card = card_of(slimcut.load(FIXTURES / "format-5.safetensors"))
    assert (card.task, card.image_size, card.mask_values, card.ignore) == ("segment", (6, 8), (0, 100, 200), (7,))


def test_version_6_holds_removed_blocks_and_a_smaller_input():
    model = slimcut.load(FIXTURES / "format-6.safetensors")
    assert (card_of(model).image_size, card_of(model).full_size) == (24, 32)
    assert [isinstance(block, nn.Identity) for block in model.layer3] == [False, True, True]


def test_the_file_carries_its_card_and_is_byte_stable(saved):
    with safe_open(saved, "pt") as file:
        header = json.loads(file.metadata()["slimcut"])
    assert (header["format_version"], header["classes"][0], header["image_size"]) == (7, "猫", 32)
    slimcut.save(slimcut.load(saved), again := saved.with_name("again.safetensors"))
    assert again.read_bytes() == saved.read_bytes()


@pytest.mark.parametrize(
    "build",
    [
        lambda: torchvision.models.resnet18(num_classes=7),
        lambda: timm.create_model("mobilenetv3_small_050", num_classes=7),
    ],
)
def test_library_models_reload_without_being_supplied(build, tmp_path):
    small = slimcut.prune(enliven(build(), EXAMPLE), EXAMPLE, ratio=0.3).model
    slimcut.save(small, tmp_path / "m.safetensors")
    assert_same_outputs(slimcut.load(tmp_path / "m.safetensors"), small, EXAMPLE)


def test_an_altered_library_model_is_not_mistaken_for_the_stock_one(tmp_path):
    model = torchvision.models.resnet18()
    model.conv1.stride = (1, 1)
    slimcut.save(model, tmp_path / "m.safetensors")
    with pytest.raises(slimcut.SlimcutError, match=r"model=MyNet\(\)"):
        slimcut.load(tmp_path / "m.safetensors")


def test_another_architecture_is_refused(saved):
    for other in (slimcut.create_model("vgg:9,M,16"), nn.Linear(2, 2), slimcut.load(saved)):
        with pytest.raises(slimcut.SlimcutError, match=r"(?i)plan|cut already"):
            slimcut.load(saved, other)


def test_a_damaged_file_gives_an_error_never_a_model(saved):
    whole, rng = saved.read_bytes(), random.Random(0)
    header_end = 8 + len(whole[8 : 8 + int.from_bytes(whole[:8], "little")].rstrip())
    for trial in range(200):
        at = rng.randrange(header_end if trial % 4 == 1 else len(whole))
        saved.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] if trial % 2 else whole[:at])
        with pytest.raises(slimcut.SlimcutError):
            slimcut.load(saved)


def test_a_newer_version_says_to_upgrade(saved):
    save_file(load_file(saved), newer := saved.with_name("new"), {"slimcut": json.dumps({"format_version": 8})})
    with pytest.raises(slimcut.SlimcutError, match=r"version 8.*Upgrade"):
        slimcut.load(newer)


@pytest.mark.parametrize("architecture", ["{folder}/code.py:build", "timm:local-dir:{folder}", "vgg:99999,99999"])
def test_a_file_cannot_name_code_or_a_huge_network(architecture, tmp_path):
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    card = Card(architecture.format(folder=tmp_path))
    (tmp_path / "m.safetensors").write_bytes(serialise(nn.Linear(1, 1), card))
    with pytest.raises(slimcut.SlimcutError, match=r"Unknown model|timm has no model|limit"):
        slimcut.load(tmp_path / "m.safetensors")
    assert not (tmp_path / "ran").exists()


def resealed(path, edit):
    """Edit the header and the tensors, and give the file a checksum that matches again."""
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["slimcut"])
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    del header["sha256"]
    edit(header, tensors)
    header["sha256"] = checkpoint._digest(header, tensors)
    save_file(tensors, edited := path.with_name("edited.safetensors"), {"slimcut": json.dumps(header)})
    return edited


def places_in(nest):
    for key in nest if isinstance(nest, dict) else range(len(nest)) if isinstance(nest, list) else ():
        yield nest, key
        yield from places_in(nest[key])


def test_a_header_edited_and_resealed_gives_an_error_or_the_same_network(saved):
    rng, original, refused = random.Random(0), slimcut.load(saved), 0
    values = [None, -1, 0, 2, 10**12, 1e308, 0.5, True, "", "ff", "x", [], [[]], [10**9], {}, {"classifier": 10**10}]

    def edit(header, _):
        nest, key = rng.choice([place for place in places_in(header) if place[1] != "format_version"])
        nest[key] = rng.choice(values)

    for _ in range(400):
        try:
            assert_same_outputs(slimcut.load(resealed(saved, edit)), original, EXAMPLE)
        except slimcut.SlimcutError:
            refused += 1
    assert refused > 200


def test_a_changed_type_of_the_same_width_is_noticed(saved):
    slimcut.save(slimcut.load(saved), saved, precision="fp16")
    saved.write_bytes(saved.read_bytes().replace(b'"F32"', b'"I32"', 1))
    with pytest.raises(slimcut.SlimcutError, match="checksum"):
        slimcut.load(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "vgg:7000,7000"}, "far larger than its weights"),
        ({"classes": ["x" * 100] * 90_000}, "over the limit of 8,000,000"),
        ({"plan": {"masks": [[8_000_000, "ff" * 1_000_000]]}}, "over 4,000,000 positions"),
        ({"heads": {"empty": 10**10}}, "does not have 10000000000 outputs"),
    ],
)
def test_a_file_past_the_limits_is_refused_before_it_takes_memory(saved, change, message):
    def edit(header, tensors):
        header.update(change)
        tensors["empty.weight"] = torch.empty(10**10, 0)

    with pytest.raises(slimcut.SlimcutError, match=message):
        slimcut.load(resealed(saved, edit))


def test_onnx_is_one_file_for_any_batch_with_metadata_and_no_paths(saved, tmp_path):
    model, file = slimcut.load(saved), tmp_path / "out" / "m.onnx"
    slimcut.export_onnx(model, EXAMPLE[:1], file)
    assert list(file.parent.iterdir()) == [file]
    assert b".py" not in file.read_bytes()
    onnx.checker.check_model(file, full_check=True)
    session = onnxruntime.InferenceSession(file)
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["slimcut"])
    assert metadata == {
        "classes": ["猫", *"bcdefghij"],
        "image_size": 32,
        "mean": [0.485, 0.456, 0.406],
        "std": [0.229, 0.224, 0.225],
        "crop": 1.0,
        "interpolation": "bilinear",
        "resize": "crop",
        "fill": [0, 0, 0],
        "pixel_ranges": {},
        "background": None,
        "activation": None,
        "task": None,
        "mask_values": None,
        "ignore": [],
        "full_size": None,
    }
    images = torch.randn(7, 3, 32, 32)
    torch.testing.assert_close(torch.from_numpy(session.run(None, {"input": images.numpy()})[0]), model(images))


def test_onnx_takes_several_inputs_and_outputs(tmp_path):
    pattern = PATTERNS["two inputs, dict output"]
    slimcut.export_onnx(pattern.build(), pattern.example(), tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert (len(session.get_inputs()), len(session.get_outputs())) == (2, 2)


def test_an_export_that_differs_from_the_model_is_not_written(tmp_path):
    model = Net(lambda m, x: -x if torch.compiler.is_exporting() else x, 16)
    with pytest.raises(slimcut.ExportError, match="other outputs"):
        slimcut.export_onnx(model, EXAMPLE, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_vgg11_slim_has_its_published_size():
    assert slimcut.measure(slimcut.create_model("vgg11-slim"), EXAMPLE).params == 9_228_362
