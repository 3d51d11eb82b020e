"""Read convolutions, linear layers and BatchNorm out of recorded operations, and count their work."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from slimcut.graph.trace import Op, Trace, Value

BATCH_NORMS = (
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_no_training",
    "_batch_norm_no_update",
    "_batch_norm_with_update",
    "cudnn_batch_norm",
    "miopen_batch_norm",
)
_OPERANDS = {"convolution": ("input", "weight", "bias"), "addmm": ("mat1", "mat2", "self"), "mm": ("self", "mat2", "")}
WEIGHTED = tuple(_OPERANDS)


@dataclass(frozen=True)
class LayerCall:
    """One call of a convolution or linear layer. Its input and output hold channels on axis 1."""

    weight: str
    input_arg: str
    bias: Value | None
    in_axis: int  # of the stored weight
    out_axis: int
    groups: int
    depthwise: bool  # each output reads one input, so channels pass through; the weight is cut on axis 0 alone


def layer_call(op: Op) -> LayerCall | None:
    """None unless the operation applies a stored weight to its input."""
    if op.name not in _OPERANDS:
        return None
    input_arg, weight_arg, bias_arg = _OPERANDS[op.name]
    weight = op.args[weight_arg]
    if weight.name is None:
        return None
    groups = op.args.get("groups", 1)
    in_axis = int(not op.args["transposed"] if op.name == "convolution" else weight.transposed)
    depthwise = groups > 1 and groups == op.args[input_arg].shape[1]
    return LayerCall(weight.name, input_arg, op.args.get(bias_arg), in_axis, 1 - in_axis, groups, depthwise)


def applied(call: LayerCall, args: Mapping[str, Any], run: Callable[..., Any], weight: torch.Tensor) -> torch.Tensor:
    """What an intercepted layer gives with another weight, shaped like its stored one, and no bias."""
    weight = weight.to(args[call.input_arg].dtype)
    if "weight" not in args:
        return torch.mm(args[call.input_arg], weight.T if call.in_axis else weight).mul_(args.get("alpha", 1))
    output: torch.Tensor = run(weight=weight, bias=None)
    return output


def epsilon_of(norm: Op) -> float:
    """cuDNN's and MIOpen's operations call it `epsilon`."""
    return float(norm.args["eps" if "eps" in norm.args else "epsilon"])


def macs_of(op: Op) -> int:
    """Multiply-accumulates of a convolution, matrix product or attention; 0 for anything else."""
    if not op.outputs:
        return 0
    produced = math.prod(op.outputs[0].shape)
    if op.name == "convolution":
        positions = math.prod(op.args["input"].shape) if op.args["transposed"] else produced
        return positions * int(math.prod(op.args["weight"].shape[1:]))
    if op.name in ("mm", "addmm", "bmm", "baddbmm"):
        return produced * op.inputs[-1].shape[-2]
    if op.name.startswith("_scaled_dot_product"):
        query, key = op.inputs[:2]
        return (math.prod(query.shape) + produced) * key.shape[-2]
    return 0


def count_macs(trace: Trace, samples: int) -> int:
    return sum(map(macs_of, trace.ops)) // samples
