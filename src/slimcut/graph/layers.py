"""Read convolutions, linear layers and BatchNorm out of recorded operations, and count their work."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from slimcut.graph.trace import Op, Part, Trace, Value, rows_of

_Rows = TypeVar("_Rows", torch.Tensor, np.ndarray[Any, Any])

BATCH_NORMS = (
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_no_training",
    "_batch_norm_no_update",
    "_batch_norm_with_update",
    "cudnn_batch_norm",
    "miopen_batch_norm",
)
LAYER_NORMS = ("native_layer_norm", "_fused_rms_norm")
DEFORMED = "torchvision::deform_conv2d"
_OPERANDS = {
    **dict.fromkeys(("convolution", DEFORMED), ("input", "weight", "bias")),
    "addmm": ("mat1", "mat2", "self"),
    "mm": ("self", "mat2", ""),
}
WEIGHTED = tuple(_OPERANDS)
PRODUCTS = {"bmm": ("self", "mat2"), "baddbmm": ("batch1", "batch2")}
"""Of two batches of matrices, with the arguments that hold them."""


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
    part: Part | None = None

    @property
    def key(self) -> str:
        """The same for all calls that apply the same numbers."""
        return f"{self.weight}[{self.part.start}]" if self.part else self.weight

    def own(self, whole: _Rows) -> _Rows:
        """Of the stored weight, or of anything with one entry for each of its rows, what this call applies."""
        return whole[rows_of(self.part, len(whole))] if self.part else whole


def layer_call(op: Op) -> LayerCall | None:
    """None unless the operation applies a stored weight to its input."""
    if op.name not in _OPERANDS:
        return None
    input_arg, weight_arg, bias_arg = _OPERANDS[op.name]
    weight = op.args[weight_arg]
    if weight.name is None:
        return None
    groups = op.args.get("groups", 1)
    in_axis = int(not op.args.get("transposed") if weight_arg == "weight" else weight.transposed)
    if weight.part and not in_axis:
        return None
    depthwise = groups > 1 and groups == op.args[input_arg].shape[1]
    bias = op.args.get(bias_arg)
    return LayerCall(weight.name, input_arg, bias, in_axis, 1 - in_axis, groups, depthwise, weight.part)


def applied(call: LayerCall, args: Mapping[str, Any], run: Callable[..., Any], weight: torch.Tensor) -> torch.Tensor:
    """What an intercepted layer gives with another weight, shaped like its stored one, and no bias."""
    weight = weight.to(args[call.input_arg].dtype)
    if "weight" not in args:
        return torch.mm(args[call.input_arg], weight.T if call.in_axis else weight).mul_(args.get("alpha", 1))
    output: torch.Tensor = run(weight=weight, bias=torch.zeros_like(args["bias"]) if "offset" in args else None)
    return output


def epsilon_of(norm: Op) -> float:
    """cuDNN's and MIOpen's operations call it `epsilon`."""
    return float(norm.args["eps" if "eps" in norm.args else "epsilon"])


def macs_of(op: Op) -> int:
    """Multiply-accumulates of a convolution or matrix product; 0 for anything else."""
    if not op.outputs:
        return 0
    produced = math.prod(op.outputs[0].shape)
    if op.name in ("convolution", DEFORMED):
        positions = math.prod(op.args["input"].shape) if op.args.get("transposed") else produced
        return positions * int(math.prod(op.args["weight"].shape[1:]))
    if op.name in ("mm", "addmm", *PRODUCTS):
        return produced * op.inputs[-1].shape[-2]
    return 0


def count_macs(trace: Trace, samples: int) -> int:
    return sum(map(macs_of, trace.ops)) // samples
