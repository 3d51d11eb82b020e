"""A varied part of the zoo, and networks that are not classifiers."""

import pytest
import torch
from torch import nn

import slimcut
from benchmarks.judge import judge
from tests.oracles import assert_cut_is_right, enliven
from tests.patterns import C2f, block

QUICK_ZOO = {
    "torchvision:shufflenet_v2_x1_0": 0.8,
    "torchvision:mobilenet_v3_small": 0.9,
    "torchvision:mnasnet0_5": 0.9,
    "torchvision:regnet_y_400mf": 0.9,
    "torchvision:lraspp_mobilenet_v3_large": 0.9,
    "timm:ghostnet_100": 0.9,
    "timm:mixnet_s": 0.9,
    "timm:skresnet18": 0.9,
    "timm:mobilevit_xxs": 0.4,
    "timm:shvit_s1": 0.7,
    "cifar-resnet20": 0.98,
}


@pytest.mark.parametrize(("name", "least_prunable"), QUICK_ZOO.items())
def test_zoo(name, least_prunable):
    verdict = judge(name)
    assert verdict.failure is None
    assert verdict.prunable >= least_prunable


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([block(3, 16), block(16, 32)])
        self.bottom = block(32, 64)
        self.up = nn.ModuleList([nn.ConvTranspose2d(64, 32, 2, 2), nn.ConvTranspose2d(32, 16, 2, 2)])
        self.merge = nn.ModuleList([block(64, 32), block(32, 16)])
        self.mask = nn.Conv2d(16, 3, 1)

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.mask(x)


class Yolo(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine = nn.Sequential(block(3, 16), nn.MaxPool2d(2), C2f(16, 32))
        self.coarse = nn.Sequential(nn.MaxPool2d(2), C2f(32, 64))
        self.squeeze, self.pool, self.pyramid = block(64, 32, 1), nn.MaxPool2d(5, 1, 2), block(128, 64, 1)
        self.up, self.neck = nn.Upsample(scale_factor=2), C2f(96, 32, 1)
        self.heads = nn.ModuleList(nn.Sequential(block(width, 16), nn.Conv2d(16, 7, 1)) for width in (32, 64))

    def forward(self, x):
        fine = self.fine(x)
        pooled = [self.squeeze(self.coarse(fine))]
        pooled.extend(self.pool(pooled[-1]) for _ in range(3))  # SPPF
        coarse = self.pyramid(torch.cat(pooled, 1))
        maps = self.neck(torch.cat([self.up(coarse), fine], 1)), coarse
        raw = [head(each) for head, each in zip(self.heads, maps, strict=True)]
        if self.training:
            return raw
        boxes, scores = torch.cat([each.view(len(x), 7, -1) for each in raw], 2).split((4, 3), 1)
        return torch.cat([boxes, scores.sigmoid()], 1)


@pytest.mark.parametrize("network", [UNet, Yolo])
def test_every_inner_layer_of_a_dense_predictor_is_cut(network, tmp_path):
    example = torch.randn(2, 3, 16, 16)
    model = enliven(network(), example)
    result = slimcut.prune(model, example, max_macs="40%", scope="layer")
    assert 0.97 * 0.4 <= result.after.macs / result.before.macs <= 0.4
    assert all(new < old for old, new in result.widths.values() if old > 7)
    assert_cut_is_right(model, example, result, network(), tmp_path)


def test_ssdlite_is_cut_trains_and_reloads(tmp_path):
    model = slimcut.create_model("torchvision:ssdlite320_mobilenet_v3_large")
    images = [torch.rand(3, 96, 96), torch.rand(3, 64, 80)]
    result = slimcut.prune(model, images, max_params="70%")
    assert 0.67 <= result.after.params / result.before.params <= 0.7

    targets = [{"boxes": torch.tensor([[5.0, 5, 40, 50]]), "labels": torch.tensor([3])}] * 2
    sum(result.model.train()(images, targets).values()).backward()
    assert all(each.grad.isfinite().all() for each in result.model.parameters())

    slimcut.save(result.model, tmp_path / "ssd.safetensors")
    with torch.no_grad():
        torch.testing.assert_close(
            slimcut.load(tmp_path / "ssd.safetensors", model)(images), result.model.eval()(images)
        )
