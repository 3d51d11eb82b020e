"""The Python API on a GPU."""

import copy
from itertools import product

import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision

import slimcut
from tests.attentions import KINDS
from tests.oracles import assert_cut_is_right, assert_same_outputs, enliven, silence_every_fourth
from tests.patterns import PATTERNS

pytestmark = pytest.mark.cuda
TF32 = 5e-3


def network(name="resnet18"):
    model = (
        torchvision.models.get_model(name, num_classes=10) if name != "own" else slimcut.create_model("cifar-resnet20")
    )
    return enliven(model, torch.randn(16, 3, 64, 64))


def error(model, original, images):
    with torch.no_grad():
        ours, theirs = (each.eval()(images).float() for each in (model, original))
    return float((ours - theirs).norm() / (theirs - theirs.mean(0)).norm())


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small", "shufflenet_v2_x0_5", "own"])
def test_a_cut_is_right_and_stays_on_the_device(name, tmp_path):
    model, example = network(name).cuda(), torch.randn(4, 3, 64, 64).cuda()
    result = slimcut.prune(model, example, max_params="70%")
    assert all(each.is_cuda for each in result.model.state_dict().values())
    assert not any("gives other values" in str(pin) for pin in result.graph.pins)
    assert_cut_is_right(model, example, result, copy.deepcopy(model), tmp_path, TF32)


@pytest.mark.parametrize(("model_on", "example_on", "data_on"), list(product(("cpu", "cuda"), repeat=3))[1:])
def test_the_model_the_example_and_the_data_may_each_be_on_either_device(model_on, example_on, data_on):
    model, images = network("own").to(model_on), torch.randn(256, 3, 32, 32)
    result = slimcut.prune(model, images[:2].to(example_on), max_macs="60%", data=images.to(data_on).split(32))
    assert result.recovery == "refit"
    assert {each.device.type for each in result.model.state_dict().values()} == {model_on}
    images = torch.randn(64, 3, 32, 32, device=model_on)
    assert error(result.model, model, images) < error(result.unrecovered, model, images)
    assert slimcut.measure(result.model, images[:2].to(example_on)).macs == pytest.approx(result.after.macs, 1e-3)


@pytest.mark.parametrize(("criterion", "recovery"), [("taylor", "bn"), ("norm", "refit"), ("reconstruction", "none")])
def test_each_criterion_and_recovery_chooses_as_on_the_cpu(criterion, recovery):
    model, images = network("own"), torch.randn(256, 3, 32, 32)
    options = {"ratio": 0.3, "round_to": 1, "data": images.split(32), "criterion": criterion, "recovery": recovery}
    there, here = (slimcut.prune(copy.deepcopy(model).to(each), images[:2], **options) for each in ("cuda", "cpu"))
    assert there.recovery == recovery
    assert error(there.model.cpu(), model, images) < 1.3 * error(here.model, model, images)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_models_are_cut_and_refitted_in_their_type(dtype, tmp_path):
    model, images = network().to("cuda", dtype), torch.randn(256, 3, 64, 64).to("cuda", dtype)
    result = slimcut.prune(model, images[:2], max_params="60%", data=images.split(32))
    assert {each.dtype for each in result.model.parameters()} == {dtype}
    assert error(result.model, model, images) < error(result.unrecovered, model, images)
    slimcut.save(result.model, tmp_path / "m.safetensors")
    assert_same_outputs(slimcut.load(tmp_path / "m.safetensors").cuda(), result.model, images[:8], 1e-6)


def test_a_threshold_cut_changes_nothing_also_under_autocast():
    model, example = silence_every_fourth(network()).cuda(), torch.randn(4, 3, 64, 64).cuda()
    with torch.autocast("cuda"):
        result = slimcut.prune(model, example, threshold=1e-6, round_to=1)
    assert result.after.params < 0.6 * result.before.params
    assert_same_outputs(result.model, model, example, TF32)


def test_attention_counts_the_same_macs_as_on_the_cpu():
    model, example = timm.create_model("deit_tiny_patch16_224", depth=2).eval(), torch.randn(1, 3, 224, 224)
    here, there = (slimcut.prune(model.to(each), example.to(each), max_params="80%") for each in ("cpu", "cuda"))
    assert (here.before.macs, here.after.params) == (there.before.macs, there.after.params)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", TF32), ("int8", 0.2)])
def test_a_model_on_the_gpu_is_exported_and_meets_a_size(precision, tolerance, tmp_path):
    model, images = network("own").cuda(), torch.randn(128, 3, 32, 32).cuda()
    small = slimcut.prune(model, images[:2], max_size="60%", data=images.split(32)).model
    slimcut.export_onnx(small, images[:2], tmp_path / "m.onnx", precision=precision, data=images.split(32))
    [given] = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"input": images.cpu().numpy()})
    wanted = small.eval()(images).detach().cpu()
    assert (torch.from_numpy(given) - wanted).norm() < tolerance * wanted.norm()


@pytest.mark.parametrize(("dtype", "fused"), [(torch.float16, False), (torch.float16, True), (torch.bfloat16, True)])
def test_slimmer_shrinks_a_model_that_learns_under_a_scaler(dtype, fused):
    model = slimcut.create_model("vgg:32,M,32,32").cuda().to(memory_format=torch.channels_last)
    optimiser, scaler = torch.optim.AdamW(model.parameters(), 0.01, fused=fused), torch.GradScaler("cuda")
    whole = sum(each.numel() for each in model.parameters())
    slimmer = slimcut.Slimmer(model, torch.randn(2, 3, 8, 8), optimiser, steps=150, max_params="50%")
    for _ in range(150):
        labels = torch.randint(3, (64,), device="cuda")
        images = torch.randn(64, 3, 8, 8, device="cuda") + F.one_hot(labels, 3)[..., None, None]
        optimiser.zero_grad()
        with torch.autocast("cuda", dtype):
            loss = F.cross_entropy(model.train()(images), labels)
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        slimmer.step()
    assert 0.45 * whole < sum(each.numel() for each in model.parameters()) <= 0.5 * whole
    assert (model.eval()(images).argmax(1) == labels).float().mean() > 0.95


@pytest.mark.parametrize("name", ["fused", "relative positions", "torch, three inputs"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_transformer_is_turned_cut_and_refitted(name, dtype):
    images = torch.randn(1088, 3, 8, 8)
    model, images = enliven(KINDS[name].build(), images[:2]).to("cuda", dtype), images.to("cuda", dtype)
    result = slimcut.prune(model, images[:2], max_macs="60%", data=images[:1024].split(64), cut="channels")
    assert not any("other values" in pin.reason for pin in result.graph.pins)
    assert error(result.model, model, images[1024:]) < error(result.unrecovered, model, images[1024:])


@pytest.mark.parametrize("name", ["lstm", "deformable conv", "rms norm", "group norm", "spectral norm"])
def test_layers_with_kernels_of_their_own_are_cut(name):
    images = torch.randn(128, 3, 8, 8, device="cuda")
    model = enliven(PATTERNS[name].build().cuda(), images)
    result = slimcut.prune(model, images[:2], ratio=0.5, scope="layer", data=images.split(32))
    assert result.model.stem[0].out_channels == 8
    result.model.train()(images).sum().backward()
