"""Awkward models through ONNX, and the files in the old runtimes that devices carry."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import slimcut
from slimcut.deploy import measure
from slimcut.deploy.exporter import Exporter
from slimcut.deploy.onnx import tracing
from slimcut.deploy.target import Target
from tests.conftest import ROOT
from tests.oracles import enliven
from tests.patterns import Net, block, chain

IMAGES = torch.randn(96, 3, 8, 8, generator=torch.Generator().manual_seed(0))
OLD_RUNTIMES = ROOT / ".venv-old-runtimes" / "bin" / "python"


def run(path, images):
    return torch.from_numpy(onnxruntime.InferenceSession(path).run(None, {"input": images.numpy()})[0])


class Boxes(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.body = nn.Sequential(block(3, width), nn.Conv2d(width, 2, 3, padding=1))
        self.shape, self.grids = None, {}

    def forward(self, x):
        return 8 * (self.body(x).sigmoid() + self.grid(x))

    def grid(self, x):
        return torch.arange(x.shape[-1]) * 10.0


class LastShape(Boxes):
    def grid(self, x):
        if self.shape != x.shape:
            self.shape, self.last = x.shape, super().grid(x).repeat(x.shape[0], 1, 1, 1)
        return self.last


class EveryShape(Boxes):
    def grid(self, x):
        if x.shape not in self.grids:
            self.grids[x.shape] = super().grid(x)
        return self.grids[x.shape]


class Squeezed(nn.Module):
    def __init__(self, outputs, finish=lambda x: x):
        super().__init__()
        self.body, self.head, self.finish = block(3, 8), nn.Linear(8, outputs), finish

    def forward(self, x):
        return self.finish(self.head(F.adaptive_avg_pool2d(self.body(x), 1).squeeze()))


AWKWARD = {
    "caches the last shape": LastShape,
    "caches by shape": EveryShape,
    "squeezes": lambda: Squeezed(3),
    "ends in a squeeze": lambda: Squeezed(1, torch.squeeze),
    "fails on one image": lambda: Squeezed(3, lambda x: x.softmax(1)),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_model_exports_for_any_batch(name, tmp_path):
    model = enliven(AWKWARD[name](), IMAGES[:2])
    slimcut.export_onnx(model, IMAGES[:2], tmp_path / "m.onnx")
    for count in (1, 5):
        torch.testing.assert_close(run(tmp_path / "m.onnx", IMAGES[:count]), model(IMAGES[:5]).detach()[:count])


@pytest.mark.parametrize(("precision", "most"), [("int8", 0.2), ("fp16", 0.01)])
def test_arithmetic_after_the_last_layer_is_not_rounded(precision, most, tmp_path):
    model = enliven(Boxes(), IMAGES)
    slimcut.export_onnx(model, IMAGES[:1], tmp_path / "m.onnx", precision=precision, data=IMAGES)
    assert (run(tmp_path / "m.onnx", IMAGES) - model(IMAGES)).abs().max() < most
    nodes = [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node]
    assert nodes[nodes.index("Sigmoid") :] == ["Sigmoid", "Add", "Mul"]


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.out = block(3, 16), block(3, 16), nn.Conv2d(16, 16, 3)

    def forward(self, bright, dim):
        return self.out(self.a(bright) + self.b(dim))


def test_dict_batches_calibrate_by_name(tmp_path):
    batches = [{"bright": 50 * each, "dim": each / 50} for each in IMAGES.split(16)]
    model, files = enliven(Pair(), batches[0]), []
    for data in (batches, [{"label": torch.zeros(16), **dict(reversed(each.items()))} for each in batches]):
        slimcut.export_onnx(model, batches[0], tmp_path / "m.onnx", precision="int8", data=data)
        files.append((tmp_path / "m.onnx").read_bytes())
    assert files[0] == files[1]


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("groups", [4, 16])
def test_a_grouped_transposed_convolution_is_cut_refitted_and_quantised(groups, symmetric, tmp_path):
    model = enliven(chain(nn.ConvTranspose2d(16, 16, 2, 2, groups=groups), nn.ReLU(), width=16), IMAGES)
    small = slimcut.prune(model, IMAGES[:1], ratio=0.3, scope="layer", data=IMAGES).model
    slimcut.export_onnx(small, IMAGES[:1], tmp_path / "m.onnx", precision="int8", data=IMAGES, symmetric=symmetric)
    assert (run(tmp_path / "m.onnx", IMAGES) - small(IMAGES)).norm() < 0.05 * small(IMAGES).norm()


def test_a_network_is_traced_once_for_all_its_cuts(monkeypatch):
    model = enliven(chain(block(16, 16, groups=16), width=16), IMAGES)
    exporter, small = Exporter(model, IMAGES[:2], Target()), slimcut.prune(model, IMAGES[:2], ratio=0.5).model
    afresh = Exporter(small, IMAGES[:2], Target()).exported(small, None).onnx
    exporter.size(model)
    monkeypatch.setattr(tracing, "_trace", lambda *_: pytest.fail("traced again"))
    assert exporter.exported(small, None).onnx == afresh


def attention(m, x):
    return x * (x.mean(1, keepdim=True) + x.amax(1, keepdim=True)).sigmoid() + x.mean(3, keepdim=True)


PORTABLE = {
    "vgg": lambda: slimcut.create_model("vgg:8,M,16"),
    "resnet": lambda: slimcut.create_model("cifar-resnet20"),
    "mobilenet": lambda: timm.create_model("mobilenetv3_small_050", num_classes=10),
    "reductions": lambda: Net(attention, 16),
}
IN_OLD_RUNTIMES = """
import json, sys, cv2, numpy, onnxruntime
images, net = numpy.load(sys.argv[2]), cv2.dnn.readNetFromONNX(sys.argv[1])
net.setInput(images)
[outputs] = onnxruntime.InferenceSession(sys.argv[1]).run(None, {"input": images})
print(json.dumps([net.forward().tolist(), outputs.tolist()]))
"""


@pytest.mark.parametrize("name", PORTABLE)
def test_old_runtimes_give_the_same_outputs(name, tmp_path):
    images = torch.randn(3, 3, 64, 64)
    model = enliven(PORTABLE[name](), images)
    slimcut.export_onnx(model, images, path := tmp_path / "m.onnx")
    written = onnx.load(path)
    operations = {node.op_type for node in written.graph.node}
    assert (written.ir_version, written.opset_import[0].version) == (8, 17)
    assert "GlobalAveragePool" in operations
    assert not any(each.startswith("Reduce") for each in operations)
    if not OLD_RUNTIMES.exists():
        pytest.skip("OpenCV 4.8 and ONNX Runtime 1.17 are not installed; .ci/run does that")
    np.save(tmp_path / "images.npy", images.numpy())
    done = subprocess.run([OLD_RUNTIMES, "-c", IN_OLD_RUNTIMES, path, tmp_path / "images.npy"], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    for outputs in json.loads(done.stdout):
        torch.testing.assert_close(torch.tensor(outputs), model(images).detach(), atol=1e-3, rtol=1e-3)


def test_telemetry_is_off_before_onnx_runtime_loads():
    script = """
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
seen = []
def note(event, args):
    if event == "import" and args[0] == "onnxruntime":
        seen.append(os.environ.get("ORT_DISABLE_TELEMETRY"))
sys.addaudithook(note)
import slimcut
slimcut.export_onnx
sys.exit(seen[:1] != ["1"])
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_coarse_clock_still_times_a_quick_call(monkeypatch):
    now = [0.0]

    def call():
        now[0] += 1e-4

    monkeypatch.setattr(measure, "time", type("Clock", (), {"perf_counter": lambda: now[0] // 0.0156 * 0.0156}))
    assert measure.timings([call])[0].median == pytest.approx(0.1, rel=0.05)
