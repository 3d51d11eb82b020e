"""One tiny network for each awkward way of using channels."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torchvision.ops import DeformConv2d


def block(inputs, outputs, kernel=3, groups=1, norm=nn.BatchNorm2d):
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, norm(outputs), nn.ReLU())


class Net(nn.Module):
    """A stem of 16 channels, then `body(self, x)` with the given layers, a block, and a classifier."""

    def __init__(self, body, width, **layers):
        super().__init__()
        self.stem, self.body = block(3, 16), body
        for name, layer in layers.items():
            setattr(self, name, layer)
        self.tail, self.head = block(width, 12), nn.Linear(12, 5)

    def forward(self, x):
        return self.head(self.tail(self.body(self, self.stem(x))).mean((2, 3)))


def chain(*layers, width):
    return Net(lambda m, x: m.layers(x), width, layers=nn.Sequential(*layers))


class C2f(nn.Module):
    def __init__(self, inputs, outputs, repeats=2):
        super().__init__()
        half = outputs // 2
        self.entry, self.exit = block(inputs, 2 * half, 1), block((2 + repeats) * half, outputs, 1)
        self.necks = nn.ModuleList(nn.Sequential(block(half, half), block(half, half)) for _ in range(repeats))

    def forward(self, x):
        parts = list(self.entry(x).chunk(2, 1))
        for neck in self.necks:
            parts.append(parts[-1] + neck(parts[-1]))
        return self.exit(torch.cat(parts, 1))


class SqueezeExcite(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate = nn.Sequential(nn.Linear(width, 8), nn.ReLU(), nn.Linear(8, width), nn.Sigmoid())

    def forward(self, x):
        batch, width = x.shape[:2]
        return x * self.gate(F.adaptive_avg_pool2d(x, 1).view(batch, width)).view(batch, width, 1, 1).expand_as(x)


class SameWidth(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = block(16, 16)

    def forward(self, x):
        return self.inner(x).reshape(*x.shape[:2], -1, 4)


class ActivatedNorm(nn.BatchNorm2d):
    def forward(self, x):
        return F.silu(super().forward(x))


def shuffle(x, groups=2):
    batch, width, *rest = x.shape
    return x.view(batch, groups, width // groups, *rest).transpose(1, 2).reshape(batch, -1, *rest)


class Flatten(nn.Module):
    def __init__(self, flatten):
        super().__init__()
        self.stem, self.flatten, self.head = block(3, 16), flatten, nn.Linear(16 * 4, 5)
        self.first = block(3, 3)

    def forward(self, x):
        return self.head(self.flatten(F.adaptive_avg_pool2d(self.stem(self.first(x)), 2)))


class TrainOnlyHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.tail, self.head = block(3, 16), block(16, 12), nn.Conv2d(12, 5, 1)
        self.auxiliary = nn.Sequential(block(16, 8), nn.Dropout2d(0.5), nn.Conv2d(8, 5, 1))

    def forward(self, x):
        x = self.stem(x)
        out = self.head(self.tail(x))
        return (out, self.auxiliary(x)) if self.training else out


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.features, self.head = block(3, 16), block(1, 16), block(16, 8), nn.Conv2d(16, 2, 1)

    def forward(self, image, depth):
        x = self.left(image) + self.right(depth)
        return {"mask": self.head(x), "more": [self.features(x)]}


def other_dimensions(conv, norm, pool):
    layers = [conv(3, 16, 3), norm(16), nn.ReLU(), pool(2), conv(16, 12, 1), norm(12), nn.ReLU(), conv(12, 5, 1)]
    return nn.Sequential(*layers)


def shared_weights():
    net = Net(lambda m, x: m.b(m.a(x)), 16, a=block(16, 16), b=block(16, 16))
    net.b[0].weight = net.a[0].weight
    return net


def frozen():
    net = chain(block(16, 16), width=16)
    net.stem.requires_grad_(False)
    return net


def write_into_slices(m, x):
    y = m.a(x)
    out = x.new_zeros(len(x), x.shape[1] + y.shape[1], *x.shape[2:])
    out[:, : x.shape[1]] = x
    out[:, x.shape[1] :] = y
    return out


def uneven_split(m, x):
    first, rest = x.split([x.shape[1] // 4, x.shape[1] - x.shape[1] // 4], 1)
    return torch.cat([m.a(first), m.b(rest)], 1)


def unpool(m, x):
    pooled, indices = F.max_pool2d(x, 2, return_indices=True)
    return F.max_unpool2d(m.a(pooled), indices, 2)


def cbam(m, x):
    return x * m.a(torch.cat([x.mean(1, keepdim=True), x.max(1, keepdim=True)[0]], 1)).sigmoid()


def with_embedding(m, x):
    return x + m.a(torch.arange(8, device=x.device)).T[:, :, None]


def recurrent(m, x):
    """Each column is one step, as in a text recogniser."""
    return m.a(x.permute(0, 3, 1, 2).flatten(2))[0].transpose(1, 2)[:, :, None]


def swap(parts):
    return torch.cat(parts[::-1], 1)


@dataclass
class Pattern:
    build: object
    stem: int | None = 16  # how many of the stem's channels must be prunable
    pinned_by: str = ""
    shapes: list = field(default_factory=lambda: [(2, 3, 8, 8)])

    def example(self):
        inputs = tuple(torch.randn(shape) for shape in self.shapes)
        return inputs if len(inputs) > 1 else inputs[0]


def body(function, width=16, **layers):
    return lambda: Net(function, width, **{name: make() for name, make in layers.items()})


def on_nhwc(function, **layers):
    return body(lambda m, x: function(m, x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), **layers)


PATTERNS = {
    "residual add": Pattern(body(lambda m, x: x + m.a(x), a=lambda: block(16, 16))),
    "concat": Pattern(body(lambda m, x: torch.cat([x, m.a(x)], 1), 24, a=lambda: block(16, 8))),
    "concat with itself": Pattern(body(lambda m, x: torch.cat([x, x], 1), 32)),
    "concat along rows": Pattern(body(lambda m, x: torch.cat([x, m.a(x)], 2), a=lambda: block(16, 16))),
    "stack and sum": Pattern(body(lambda m, x: torch.stack([x, m.a(x)], 1).sum(1), a=lambda: block(16, 16))),
    "c2f": Pattern(lambda: chain(C2f(16, 16), width=16)),
    "chunk": Pattern(body(lambda m, x: swap(x.chunk(2, 1)))),
    "gated halves": Pattern(body(lambda m, x: x.chunk(2, 1)[0] * x.chunk(2, 1)[1].sigmoid(), 8), 8),
    "glu": Pattern(lambda: chain(nn.GLU(1), width=8), 8),
    "unpooling": Pattern(body(unpool, a=lambda: block(16, 16))),
    "uneven split": Pattern(body(uneven_split, a=lambda: block(4, 8), b=lambda: block(12, 8))),
    "stored split": Pattern(body(lambda m, x: swap(x.split([4, 12], 1))), 0, "split_with_sizes"),
    "stored first part": Pattern(body(lambda m, x: swap(x.split([4, x.shape[1] - 4], 1))), 12, "split_with_sizes"),
    "stored split of a concat": Pattern(
        body(lambda m, x: swap(torch.cat([m.a(x), x], 1).split([8, x.shape[1]], 1)), 24, a=lambda: block(16, 8))
    ),
    "sizes in a list attribute": Pattern(body(lambda m, x: swap(x.split(m.sizes, 1)), sizes=lambda: [5, 11])),
    "size in an attribute": Pattern(body(lambda m, x: swap(x.split(m.part, 1)), part=lambda: 4)),
    "bound in an attribute": Pattern(body(lambda m, x: swap([x[:, : m.bound], x[:, m.bound :]]), bound=lambda: 5)),
    "attribute with another use": Pattern(
        body(lambda m, x: swap(x.split(m.part, 1)) / m.part, part=lambda: 8), 0, "split"
    ),
    "groups in an attribute": Pattern(
        body(
            lambda m, x: F.conv2d(x, m.blur, padding=1, groups=m.channels),
            blur=lambda: nn.Parameter(torch.rand(16, 1, 3, 3)),
            channels=lambda: 16,
        )
    ),
    "stored slice": Pattern(body(lambda m, x: swap([x[:, :8], x[:, 8:]])), 8, "slice"),
    "stored slice from the end": Pattern(body(lambda m, x: swap([x[:, :-4], x[:, -4:]])), 12, "slice"),
    "computed slice": Pattern(body(lambda m, x: swap([x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :]]))),
    "strided slice": Pattern(body(lambda m, x: swap([x[:, ::2], x[:, 1::2]])), 8),
    "index": Pattern(body(lambda m, x: x * x[:, 3].unsqueeze(1)), 12, "select"),
    "write into slices": Pattern(body(write_into_slices, 24, a=lambda: block(16, 8))),
    "stored padding": Pattern(body(lambda m, x: F.pad(x, (0, 0, 0, 0, 4, 4)) + m.a(x), 24, a=lambda: block(16, 24))),
    "spatial padding": Pattern(body(lambda m, x: F.pad(F.pad(x, (1, 0, 1, 0)), (1, 1, 1, 1), "reflect"))),
    "channel shuffle": Pattern(body(lambda m, x: shuffle(x)), 8),
    "nn.ChannelShuffle": Pattern(lambda: chain(nn.ChannelShuffle(2), width=16), 8),
    "fixed group size": Pattern(body(lambda m, x: x.view(len(x), -1, 2, 8, 8).amax(2), 8), 8),
    "pixel shuffle": Pattern(lambda: chain(nn.PixelShuffle(2), width=4), 4),
    "pixel unshuffle": Pattern(lambda: chain(nn.PixelUnshuffle(2), width=64)),
    "squeeze-excite": Pattern(lambda: chain(SqueezeExcite(16), width=16)),
    "spatial attention": Pattern(body(lambda m, x: x * m.a(x).sigmoid(), a=lambda: nn.Conv2d(16, 1, 1))),
    "one-channel conv": Pattern(lambda: chain(block(16, 1), block(1, 8), width=8)),
    "grouped conv": Pattern(lambda: chain(block(16, 32, groups=4), width=32)),
    "depthwise": Pattern(lambda: chain(block(16, 16, groups=16), width=16)),
    "depthwise multiplier": Pattern(lambda: chain(block(16, 48, groups=16), width=48)),
    "transposed conv": Pattern(lambda: chain(nn.ConvTranspose2d(16, 8, 2, 2), nn.BatchNorm2d(8), width=8)),
    "grouped transposed": Pattern(lambda: chain(nn.ConvTranspose2d(16, 8, 2, 2, groups=2), nn.BatchNorm2d(8), width=8)),
    "depthwise transposed": Pattern(lambda: chain(nn.ConvTranspose2d(16, 32, 2, 2, groups=16), width=32)),
    "flatten nchw": Pattern(lambda: Flatten(lambda x: x.view(len(x), -1))),
    "flatten nhwc": Pattern(lambda: Flatten(lambda x: x.permute(0, 2, 3, 1).flatten(1))),
    "flatten to a stored size": Pattern(lambda: Flatten(lambda x: x.view(-1, 64)), 0, "view"),
    "linear on nhwc": Pattern(
        body(lambda m, x: m.a(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), 8, a=lambda: nn.Linear(16, 8))
    ),
    "layer called twice": Pattern(body(lambda m, x: m.a(m.a(x)), a=lambda: block(16, 16))),
    "shared weights": Pattern(shared_weights),
    "per-channel parameters": Pattern(
        body(
            lambda m, x: m.act(x * m.scale.view(1, -1, 1, 1) * m.position),
            scale=lambda: nn.Parameter(torch.randn(16)),
            position=lambda: nn.Parameter(torch.randn(1, 16, 8, 8)),
            act=lambda: nn.PReLU(16),
        )
    ),
    "unregistered constant": Pattern(body(lambda m, x: x * m.scale, scale=lambda: torch.rand(16, 1, 1)), 0, "mul"),
    "train-only head": Pattern(TrainOnlyHead),
    "two inputs, dict output": Pattern(TwoInputs, None, shapes=[(2, 3, 8, 8), (2, 1, 8, 8)]),
    "numpy round trip": Pattern(body(lambda m, x: torch.from_numpy(x.detach().numpy()[:, ::-1].copy())), 0, "numpy"),
    "list round trip": Pattern(body(lambda m, x: torch.tensor(x.tolist())), 0, "tolist"),
    "reshape by the input's width": Pattern(lambda: chain(SameWidth(), width=16)),
    "shape in an attribute": Pattern(
        body(
            lambda m, x: x * m.scale.view(m.shape), scale=lambda: nn.Parameter(torch.rand(16)), shape=lambda: (16, 1, 1)
        )
    ),
    "roll": Pattern(body(lambda m, x: x.roll(1, 1)), 0, "roll"),
    "spatial roll": Pattern(body(lambda m, x: x.roll(1, 2))),
    "no rule": Pattern(body(lambda m, x: torch.fft.fft(x, dim=1).real), 0, "fft"),
    "mean over channels": Pattern(body(lambda m, x: x - x.mean(1, keepdim=True))),
    "cbam": Pattern(body(cbam, a=lambda: nn.Conv2d(2, 1, 3, padding=1))),
    "index of the largest channel": Pattern(body(lambda m, x: x * x.max(1, keepdim=True)[1]), 0, "max"),
    "softmax over channels": Pattern(body(lambda m, x: x.softmax(1)), 0, "softmax"),
    "l2 normalisation": Pattern(body(lambda m, x: F.normalize(x))),
    "l2 normalisation on nhwc": Pattern(on_nhwc(lambda m, x: F.normalize(x, dim=-1))),
    "layer norm": Pattern(on_nhwc(lambda m, x: m.a(x), a=lambda: nn.LayerNorm(16))),
    "layer norm without affine": Pattern(
        on_nhwc(lambda m, x: m.a(x), a=lambda: nn.LayerNorm(16, elementwise_affine=False))
    ),
    "layer norm of a whole map": Pattern(lambda: chain(nn.LayerNorm((16, 8, 8)), width=16)),
    "layer norm of each row": Pattern(lambda: chain(nn.LayerNorm(8), width=16)),
    "layer norm by hand": Pattern(body(lambda m, x: (x - x.mean(1, True)) / (x.var(1, keepdim=True) + 1e-3).sqrt())),
    "rms norm": Pattern(on_nhwc(lambda m, x: m.a(x), a=lambda: nn.RMSNorm(16, 1e-5))),
    "embedding": Pattern(body(with_embedding, a=lambda: nn.Embedding(8, 16))),
    "deformable conv": Pattern(
        body(
            lambda m, x: m.b(x, m.a(x)), 8, a=lambda: nn.Conv2d(16, 36, 1), b=lambda: DeformConv2d(16, 8, 3, padding=1)
        )
    ),
    "lstm": Pattern(body(recurrent, 12, a=lambda: nn.LSTM(16 * 8, 6, 2, batch_first=True, bidirectional=True))),
    "gru": Pattern(body(recurrent, 12, a=lambda: nn.GRU(16 * 8, 12, batch_first=True))),
    "scaled by its width": Pattern(body(lambda m, x: x / x.shape[1]), 0, "div"),
    "scaled by an earlier width": Pattern(body(lambda m, x: m.a(x) / x.shape[1], 8, a=lambda: block(16, 8)), 0, "div"),
    "assertion on the width": Pattern(body(lambda m, x: torch._assert(x.shape[1] == 16, "16") or x), 0, "convolution"),
    "branch on the width": Pattern(body(lambda m, x: x.tanh() if x.shape[1] == 16 else x.sin()), 0, "tanh"),
    "group norm": Pattern(lambda: chain(nn.GroupNorm(2, 16), width=16)),
    "group norm of single channels": Pattern(lambda: chain(nn.GroupNorm(16, 16), width=16)),
    "instance norm": Pattern(lambda: chain(nn.InstanceNorm2d(16, affine=True), nn.BatchNorm2d(16), width=16)),
    "weight norm": Pattern(lambda: chain(parametrizations.weight_norm(nn.Conv2d(16, 8, 1)), width=8)),
    "spectral norm": Pattern(lambda: chain(parametrizations.spectral_norm(nn.Conv2d(16, 8, 1)), width=8)),
    "spectral norm as a hook": Pattern(lambda: chain(nn.utils.spectral_norm(nn.Conv2d(16, 8, 1)), width=8)),
    "standardised weight": Pattern(
        body(
            lambda m, x: F.conv2d(x, m.kernel / m.kernel.std()), kernel=lambda: nn.Parameter(torch.randn(16, 16, 1, 1))
        ),
        0,
        "conv",
    ),
    "dropout": Pattern(lambda: chain(nn.Dropout2d(0.3), nn.Dropout(0.3), width=16)),
    "1d": Pattern(lambda: other_dimensions(nn.Conv1d, nn.BatchNorm1d, nn.MaxPool1d), None, shapes=[(2, 3, 12)]),
    "3d": Pattern(lambda: other_dimensions(nn.Conv3d, nn.BatchNorm3d, nn.AvgPool3d), None, shapes=[(2, 3, 6, 6, 6)]),
    "SyncBatchNorm": Pattern(lambda: nn.SyncBatchNorm.convert_sync_batchnorm(chain(block(16, 8), width=8))),
    "BN subclass": Pattern(lambda: chain(block(16, 8, norm=ActivatedNorm), width=8)),
    "BN without affine": Pattern(lambda: chain(block(16, 8, norm=lambda n: nn.BatchNorm2d(n, affine=False)), width=8)),
    "BN without statistics": Pattern(
        lambda: chain(block(16, 8, norm=lambda n: nn.BatchNorm2d(n, track_running_stats=False)), width=8)
    ),
    "BN with neither": Pattern(
        lambda: chain(block(16, 8, norm=lambda n: nn.BatchNorm2d(n, affine=False, track_running_stats=False)), width=8)
    ),
    "frozen layers": Pattern(frozen),
}
