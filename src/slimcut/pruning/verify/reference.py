"""Run an operation that blends channels, in the uncut model, as if only the channels that stay were there."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from slimcut.graph.flow import Mask
from slimcut.graph.layers import LAYER_NORMS, PRODUCTS
from slimcut.graph.rules import REDUCTIONS
from slimcut.graph.rules.channelwise import axes_of
from slimcut.graph.trace import Op

BLENDING = {*PRODUCTS, *LAYER_NORMS, "native_group_norm", *REDUCTIONS.split()}


def blended_argument(op: Op) -> str:
    return PRODUCTS[op.name][0] if op.name in PRODUCTS else next(iter(op.args))


def blended_axes(op: Op) -> set[int]:
    if op.name in LAYER_NORMS:
        return set(range(len(op.inputs[0].shape))[-len(op.args["normalized_shape"]) :])
    return {2} if op.name in PRODUCTS else {1} if op.name == "native_group_norm" else axes_of(op)


def over_kept(op: Op, args: Mapping[str, Any], run: Callable[..., Any], kept: Mapping[int, Mask]) -> Any:
    """`kept` is by axis of the blended argument. A normalisation leaves the other channels zero."""
    key = blended_argument(op)
    whole, masks = args[key], {axis: mask for axis, mask in kept.items() if not mask.all() and axis in blended_axes(op)}
    if not masks:
        return run()
    staying = {axis: torch.from_numpy(mask).to(whole.device).nonzero()[:, 0] for axis, mask in masks.items()}

    def narrowed(tensor: torch.Tensor | None, first: int) -> Any:
        for axis, positions in staying.items():
            tensor = tensor if tensor is None else tensor.index_select(axis - first, positions)
        return tensor

    changed = {key: (part := narrowed(whole, 0))}
    if op.name in PRODUCTS:
        changed[PRODUCTS[op.name][1]] = narrowed(args[PRODUCTS[op.name][1]], 1)
    if op.name in PRODUCTS or op.name in REDUCTIONS.split():
        return run(**changed)
    first = min(blended_axes(op))
    changed |= {name: narrowed(args.get(name), first) for name in ("weight", "bias")}
    groups = part.shape[1] if args.get("group") == whole.shape[first] else args.get("group")
    result = run(**changed, normalized_shape=part.shape[first:], C=part.shape[first], group=groups)[0]
    for axis, positions in staying.items():
        shape = (*result.shape[:axis], whole.shape[axis], *result.shape[axis + 1 :])
        result = result.new_zeros(shape).index_copy_(axis, positions, result)
    full, *statistics = run()  # in the layout that the code after it has met
    return full.copy_(result), *statistics
