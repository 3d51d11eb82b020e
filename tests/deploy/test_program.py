"""An ONNX graph that PyTorch runs gives what ONNX Runtime does."""

import pytest
import torch
from torch import nn

from slimcut.deploy.onnx import operations
from slimcut.deploy.onnx.file import Flat, inputs_of
from slimcut.deploy.onnx.program import Program
from slimcut.deploy.onnx.runtime import OnnxModel
from slimcut.deploy.onnx.tracing import Tracer
from tests.deploy.networks import IMAGES, mobile


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.up = (
            nn.Conv2d(3, 8, 2, padding="same", dilation=3),
            nn.ConvTranspose2d(8, 8, 3, 2, 1, 1, groups=2),
        )
        self.norms = nn.Sequential(
            nn.GroupNorm(2, 8), nn.PReLU(8), nn.BatchNorm2d(8), nn.ELU(), nn.Mish(), nn.LeakyReLU()
        )
        self.pools = nn.Sequential(
            nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.ReflectionPad2d(1), nn.AvgPool2d(3, 2, 1, count_include_pad=False)
        )
        self.block = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
        self.token = nn.Parameter(torch.randn(1, 1, 8))

    def forward(self, x):
        x = self.pools(self.norms(self.up(self.conv(x))))
        first, second = nn.functional.interpolate(x, scale_factor=2).chunk(2, 1)
        x = nn.functional.interpolate(torch.cat([second.tanh(), first.abs().sqrt()], 1), (5, 7), mode="bilinear")
        tokens = torch.cat([self.token.expand(x.shape[0], -1, -1), x[:, :, 1::2].flatten(2).transpose(1, 2)], 1)
        tokens = self.block(tokens)
        return nn.functional.normalize(tokens[:, 0]).log_softmax(1), tokens.cumsum(1).amax(1), tokens.argmax(2)


def program_of(model):
    graph = Tracer().graph(Flat(model.eval(), IMAGES[:2]), IMAGES[:2])
    return Program.of(graph), OnnxModel(graph.SerializeToString())


@pytest.mark.parametrize("build", [mobile, Mixed])
def test_it_runs_and_is_written_as_the_graph_was(build):
    program, runtime = program_of(model := build())
    inputs = inputs_of(model, IMAGES[:5])
    for made in (program(inputs), OnnxModel(program.as_onnx().SerializeToString())(*inputs)):
        torch.testing.assert_close(made, runtime(*inputs), atol=1e-4, rtol=1e-4)


def test_gradients_are_the_models_and_an_unknown_operation_only_stops_them(monkeypatch):
    program, runtime = program_of(model := mobile())
    images = IMAGES[:3].clone().requires_grad_()
    ours, theirs = (
        torch.autograd.grad(each.square().sum(), images)[0] for each in (program([images])[0], model(images))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)
    monkeypatch.delitem(operations.OPERATIONS, "GlobalAveragePool")
    [made] = program([images])
    torch.testing.assert_close(made, runtime(IMAGES[:3])[0], atol=1e-4, rtol=1e-4)
    assert not made.requires_grad
