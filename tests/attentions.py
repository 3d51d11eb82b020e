"""One tiny transformer for each way of writing attention. All have 4 heads of 8 on a trunk of 32, or say so."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


class Attention(nn.Module):
    def __init__(self, compute, **layers):
        super().__init__()
        self.compute, self.num_heads, self.head_dim, self.scale = compute, 4, 8, 8**-0.5
        for name, make in {"out": linear(), **layers}.items():
            setattr(self, name, make())

    def split(self, x):
        return x.unflatten(-1, (self.num_heads, self.head_dim)).transpose(1, 2)

    def merged(self, x):
        return self.out(x.transpose(1, 2).flatten(2))

    def forward(self, x):
        return self.compute(self, x)


class Block(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.norm1, self.attention, self.norm2 = nn.LayerNorm(32), attention, nn.LayerNorm(32)
        self.mlp = nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32))
        self.gamma = nn.Parameter(torch.rand(32) + 0.5)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.gamma * self.mlp(self.norm2(x))


class Transformer(nn.Module):
    """For images of 8 px: a class token and 16 patches."""

    def __init__(self, attention, classes=5):
        super().__init__()
        self.patches, self.norm, self.head = nn.Conv2d(3, 32, 2, 2), nn.LayerNorm(32), nn.Linear(32, classes)
        self.token, self.positions = nn.Parameter(torch.randn(1, 1, 32)), nn.Parameter(torch.randn(1, 17, 32) / 4)
        self.blocks = nn.Sequential(Block(attention()), Block(attention()))

    def forward(self, x):
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), self.patches(x).flatten(2).transpose(1, 2)], 1)
        return self.head(self.norm(self.blocks(x + self.positions))[:, 0])


def linear(outputs=32, bias=True):
    return lambda: nn.Linear(32, outputs, bias)


def fused(m, x):
    return m.qkv(x).reshape(*x.shape[:2], 3, m.num_heads, m.head_dim).permute(2, 0, 3, 1, 4).unbind()


def separate(m, x, memory=None):
    return m.split(m.q(x)), *(m.split(each(x if memory is None else memory)) for each in (m.k, m.v))


def kernel(m, parts, **options):
    return m.merged(F.scaled_dot_product_attention(*parts, **options))


def by_hand(m, parts, scale, bias=0):
    q, k, v = parts
    return m.merged((q @ k.transpose(-2, -1) * scale + bias).softmax(-1) @ v)


def by_einsum(m, x):
    q, k, v = (each(x).unflatten(-1, (m.num_heads, -1)) for each in (m.q, m.k, m.v))
    weights = (torch.einsum("bihd,bjhd->bhij", q, k) / math.sqrt(q.shape[-1])).softmax(-1)
    return m.out(torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2))


def interleaved(m, x):
    return kernel(m, m.qkv(x).view(*x.shape[:2], m.num_heads, 3, -1).permute(3, 0, 2, 1, 4).unbind())


def from_the_width(m, x):
    batch, tokens, width = x.shape
    q, k, v = m.qkv(x).reshape(batch, tokens, 3, m.num_heads, width // m.num_heads).permute(2, 0, 3, 1, 4)
    return m.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(batch, tokens, width))


def relative(m, x):
    steps = torch.arange(17, device=x.device)
    return by_hand(m, fused(m, x), m.scale, m.table[steps[:, None] - steps + 16].permute(2, 0, 1))


def windows(m, x):
    inside = kernel(m, fused(m, x[:, 1:].reshape(-1, 4, x.shape[2])))
    return torch.cat([inside.view(x.shape[0], 16, -1).mean(1, True), inside.view(x.shape[0], 16, -1)], 1)


def normed(m, x):
    q, k, v = fused(m, x)
    return kernel(m, (m.q_norm(q), m.k_norm(k), v))


def rotary(m, x):
    q, k, v = fused(m, x)
    angles = torch.outer(torch.arange(17.0), torch.arange(1.0, 9)).to(x) / 20
    q, k = (each * angles.cos() + each.flip(-1) * angles.sin() for each in (q, k))
    return kernel(m, (q, k, v))


def without_key_bias(m, x):
    made = F.linear(x, m.qkv.weight, torch.cat([m.q_bias, torch.zeros_like(m.v_bias), m.v_bias]))
    return kernel(m, made.reshape(*x.shape[:2], 3, m.num_heads, -1).permute(2, 0, 3, 1, 4).unbind())


def convolved_values(m, x):
    q, k, v = fused(m, x)
    local = m.local(v.transpose(2, 3).flatten(1, 2)).transpose(1, 2)
    return m.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2) + local)


@dataclass
class Kind:
    compute: object
    layers: dict
    heads: bool = True  # whether whole heads can go
    places: bool = True  # and places inside them
    turns: int = 2  # of queries with keys, and values with their reader, how many pairs can be rotated

    def build(self, classes=5):
        return Transformer(lambda: Attention(self.compute, **self.layers), classes)


def vector():
    return nn.Parameter(torch.randn(32))


def torch_attention(**options):
    return {"out": nn.Identity, "inner": lambda: nn.MultiheadAttention(32, 4, batch_first=True, **options)}


FUSED, SEPARATE = {"qkv": linear(96)}, {"q": linear(), "k": linear(), "v": linear()}
KINDS = {
    "fused": Kind(lambda m, x: kernel(m, fused(m, x)), FUSED),
    "separate": Kind(lambda m, x: kernel(m, separate(m, x)), SEPARATE),
    "stored scale": Kind(lambda m, x: by_hand(m, fused(m, x), m.scale), FUSED),
    "literal scale": Kind(lambda m, x: by_hand(m, separate(m, x), 8**-0.5), SEPARATE),
    "other scale": Kind(lambda m, x: kernel(m, fused(m, x), scale=0.5), FUSED),
    "einsum": Kind(by_einsum, SEPARATE),
    "interleaved": Kind(interleaved, FUSED),
    "cross": Kind(lambda m, x: kernel(m, separate(m, x, m.memory(x[:, ::3]))), {**SEPARATE, "memory": linear()}),
    "relative positions": Kind(relative, {**FUSED, "table": lambda: nn.Parameter(torch.randn(33, 4))}),
    "windows": Kind(windows, FUSED),
    "normed queries": Kind(
        normed, {**FUSED, "q_norm": lambda: nn.LayerNorm(8), "k_norm": lambda: nn.LayerNorm(8)}, turns=1
    ),
    "rotary": Kind(rotary, FUSED, places=False, turns=1),
    "no key bias": Kind(without_key_bias, {"qkv": linear(96, False), "q_bias": vector, "v_bias": vector}),
    "convolved values": Kind(
        convolved_values, {**FUSED, "local": lambda: nn.Conv1d(32, 32, 3, 1, 1, groups=32)}, turns=1
    ),
    "sizes from the width": Kind(from_the_width, FUSED, heads=False),
    "torch": Kind(lambda m, x: m.inner(x, x, x, need_weights=False)[0], torch_attention(), heads=False),
    "torch, with weights": Kind(lambda m, x: m.inner(x, x, x)[0], torch_attention(), heads=False),
    "torch, cross": Kind(lambda m, x: m.inner(x, memory := x[:, ::3], memory)[0], torch_attention(), heads=False),
    "torch, three inputs": Kind(lambda m, x: m.inner(x + 1, x - 1, x)[0], torch_attention(), heads=False),
}
