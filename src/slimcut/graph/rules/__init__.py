"""The table of rules: what each operation does with channels. An operation with no rule pins them."""

from collections.abc import Callable
from typing import Any

from slimcut.errors import SlimcutError, first_line, raise_if_out_of_memory
from slimcut.graph._dispatch import operator_name
from slimcut.graph.flow import OF_LAYER, Flow
from slimcut.graph.layers import BATCH_NORMS, LAYER_NORMS, PRODUCTS, WEIGHTED, layer_call
from slimcut.graph.rules import blending, channelwise, joining, reshaping, weighted
from slimcut.graph.trace import STILL_STORED, Op

Rule = Callable[[Flow, Op], None]

FACTORIES = "empty zeros ones full rand randn new_empty new_zeros new_ones new_full"
LIKE = "empty_like zeros_like ones_like full_like rand_like randn_like"
VIEWS = "view _unsafe_view squeeze unsqueeze"
SPLITS = "split split_with_sizes unsafe_split unsafe_split_with_sizes"
COPIES = "alias detach clone _to_copy lift_fresh"
REDUCTIONS = "mean sum amax amin max min var std var_mean std_mean logsumexp linalg_vector_norm"
RESAMPLING = """
    max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
    avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d grid_sampler_2d grid_sampler_3d
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
"""
# Elementwise operations that do not carry torch's `pointwise` tag in every supported version.
_UNTAGGED = """
    copy fill zero bernoulli uniform normal native_dropout masked_fill _prelu_kernel log_sigmoid_forward
    relu hardtanh hardswish hardsigmoid leaky_relu elu celu gelu silu mish softplus threshold floor_divide rsub
"""
_TABLE: list[tuple[Rule, str]] = [
    (weighted.weighted, " ".join(WEIGHTED)),
    (weighted.batch_norm, " ".join(BATCH_NORMS)),
    (channelwise.elementwise, f"{COPIES} {LIKE} {_UNTAGGED}"),
    (channelwise.spatial, RESAMPLING),
    (channelwise.unpool, "max_unpool2d max_unpool3d"),
    (channelwise.per_channel, "torchvision::roi_align"),
    (channelwise.along, "prod _softmax _safe_softmax _log_softmax cumsum flip roll sort topk"),
    (channelwise.lookup, "embedding index index_select"),
    (blending.reduction, REDUCTIONS),
    (blending.layer_norm, " ".join(LAYER_NORMS)),
    (blending.group_norm, "native_group_norm"),
    (blending.product, " ".join(PRODUCTS)),
    (channelwise.factory, FACTORIES),
    (reshaping.view, VIEWS),
    (reshaping.restride, "as_strided"),
    (reshaping.permute, "permute transpose t"),
    (reshaping.expand, "expand repeat"),
    (reshaping.pixel_shuffle, "pixel_shuffle"),
    (reshaping.pixel_unshuffle, "pixel_unshuffle"),
    (reshaping.channel_shuffle, "channel_shuffle"),
    (joining.cat, "cat stack"),
    (joining.split, SPLITS),
    (joining.glu, "glu"),
    (joining.slicing, "slice"),
    (joining.select, "select unbind"),
    (joining.pad, "constant_pad_nd"),
]
_RULES = {name: rule for rule, names in _TABLE for name in names.split()}
_READY_MADE = {"elementwise": channelwise.elementwise, "per_channel": channelwise.per_channel}


def register_rule(operation: Any, rule: Rule | str) -> None:
    """Teach slimcut an operation, given as `torch.ops.library.name` or "library::name".

    `rule` is "elementwise", "per_channel" or a function of (flow, op). Cuts that rely on it are checked like any other.
    """
    if isinstance(rule, str) and rule not in _READY_MADE:
        raise SlimcutError(f"There is no rule called {rule!r}. Use {' or '.join(_READY_MADE)}, or pass a function.")
    if (
        not isinstance(operation, str)
        and not hasattr(operation, "overloads")
        and not hasattr(operation, "overloadpacket")
    ):
        raise SlimcutError(f"{operation!r} is not an operator. Pass torch.ops.library.name or 'library::name'.")
    _RULES[operator_name(operation)] = _READY_MADE[rule] if isinstance(rule, str) else rule


def apply_rule(flow: Flow, op: Op) -> None:
    rule = _RULES.get(op.name, channelwise.elementwise if op.pointwise else None)
    if op.outputs and op.outputs[0].name and (op.name in STILL_STORED or op.outputs[0].part):
        return  # a cast, transpose or part of a stored tensor is that tensor still
    sure = OF_LAYER if layer_call(op) else max(map(flow.how_sure, flow.surest(op.inputs)), default=0)
    flow.sureness.update({value.id: sure for value in op.outputs})
    if not op.outputs:
        flow.pin_inputs(op, "takes them out of PyTorch" if op.data_dependent else "gave no result on the example")
    elif rule is None:
        flow.pin_inputs(op, "has no rule")
    else:
        try:
            rule(flow, op)
        except Exception as error:  # a use that the rule did not foresee: keep the channels rather than fail
            raise_if_out_of_memory(error)
            for value in (*op.inputs, *op.outputs):
                flow.pin(
                    op, flow.identities(value), f"is used in a way that its rule cannot follow ({first_line(error)})"
                )
