"""Learn a model's channel graph by trying cuts on it, until every reading of it has survived a replay."""

from collections.abc import Collection
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
from torch import nn

from slimcut.errors import SlimcutError
from slimcut.graph.branches import other_branches
from slimcut.graph.build import build_graph
from slimcut.graph.channels import ChannelGraph
from slimcut.graph.example import beside
from slimcut.graph.fallbacks import Fallback, Fault, next_fallback
from slimcut.graph.flow import PIN_INPUTS, RESIZE, Mask, Pin
from slimcut.graph.kept_widths import kept_widths
from slimcut.graph.masks import unmasked
from slimcut.graph.record import record, record_modes
from slimcut.graph.replay import first_divergence
from slimcut.graph.state import copy_with
from slimcut.graph.trace import Site, owner
from slimcut.graph.weight_norms import weight_norms, without_weight_norms
from slimcut.progress import progress_bar
from slimcut.pruning.cut import cut
from slimcut.pruning.plan import plan_for
from slimcut.pruning.select.steps import order_steps
from slimcut.pruning.verify.check import check_plan

_SECONDS_A_MODULE = 0.01


class Analysis:
    """Owns the graph, which gains pins whenever a cut fails."""

    def __init__(self, model: nn.Module, example: Any, unused: Collection[str] = (), in_place: bool = False) -> None:
        """Unless the model is to be cut `in_place`, the graph is that of a copy without weight or spectral norm."""
        if not isinstance(model, nn.Module):
            raise SlimcutError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
            inner = "_orig_mod" if hasattr(model, "_orig_mod") else "module"
            raise SlimcutError(f"The model is wrapped in {type(model).__name__}. Pass model.{inner} instead.")
        if any(nn.parameter.is_lazy(each) or each.is_meta for each in model.parameters()):
            raise SlimcutError("The model has lazy or meta parameters. Give them values first, as by running it once.")
        model = unmasked(model)
        self.weight_norms = {} if in_place else weight_norms(model)
        self.model, self.example = model, example = without_weight_norms(model) if self.weight_norms else model, example
        self._unused = [unused] if isinstance(unused, str) else unused
        self._fallbacks: tuple[dict[Site, Fallback], ...] = ({}, {})  # for each of the graph's readings
        self._stale: set[str] = set()  # kept widths that the forward pass turned out to depend on
        self._fewest = 1
        self._follows_heads = False  # until the rest is settled
        with progress_bar("following the channels", _SECONDS_A_MODULE * len(list(model.modules()))):
            # A forward pass may change the model: a cache, a counter, a buffer. So each one starts from a copy.
            traces = record_modes(copy_with(model, {}), example)
            self._traces = (*traces, *other_branches(model, example, traces))
            self._settle()
            if self.graph.heads:
                self._follows_heads = True
                self._settle()

    def _settle(self) -> None:
        self._build()
        while not self.accepts(self._probe(), numerically=False):
            pass

    def _build(self) -> None:
        proved = [build_graph(self.model, self._traces, self._fallbacks[0], self._unused)]
        if self._follows_heads:
            proved.append(build_graph(self.model, self._traces, self._fallbacks[1], self._unused, proved[0]))
        widths = [
            {name: ids for name, ids in kept_widths(self.model, each).items() if name not in self._stale}
            for each in proved
        ]
        self._widths = widths[0].keys()
        widths[1:] = [{name: ids for name, ids in each.items() if name in self._widths} for each in widths[1:]]
        guessed = [
            replace(each, sizes={**own, **each.sizes}, fewest=self._fewest)
            for each, own in zip(proved, widths, strict=True)
        ]
        self._proved, self.graph = (reduce(ChannelGraph.with_heads, each) for each in (proved, guessed))

    def _probe(self) -> Mask:
        """A cut through every group, at scattered positions and to differing depths."""
        rng = np.random.default_rng(0)
        steps = order_steps(self.graph, rng.random(len(self.graph.pin_of)), 1, even=True)
        taken = np.append(rng.random(steps.count) < 0.3, False)
        taken[np.unique(steps.family, return_index=True)[1]] = True
        return ~taken[steps.step_of]

    def accepts(self, keep: Mask, numerically: bool = True) -> bool:
        """Whether this cut is right. If it is not, the graph changes so that the next plan avoids the fault."""
        graph, fault = self.graph, self._find_fault(self.graph, keep, numerically)
        if fault is None:
            return True
        if (
            numerically
            and self._fewest == 1
            and any(len(set(ids[keep[ids]])) == 1 < len(set(ids)) for ids in graph.axes())
        ):
            self._fewest = 2  # an axis of one has other strides and gets squeezed, which says nothing of wider cuts
            self._build()
            return False
        reading = int(not keep[graph.is_head].all())
        if reading and (also := self._find_fault(graph, keep | graph.is_head, numerically)):  # not the heads' doing
            reading, fault, keep = 0, also, keep | graph.is_head
        op = self._traces[fault.trace].ops[fault.index]
        if self._widths:
            plain = self._find_fault(self._proved, keep, numerically)
            read = any(f"{op.module}.{name}".lstrip(".") in self._widths for name in op.attributes)
            if not plain or (plain.trace, plain.index) > (fault.trace, fault.index) or (read and plain != fault):
                self._leave_stale(op.module)
                return False
        fallback = next_fallback(graph.readings[reading], fault, keep, self._fallbacks[reading].get(op.site))
        if not fallback or fallback.level >= PIN_INPUTS:  # a size that another line has changed cannot be pinned here
            for other in self._traces[fault.trace].ops:
                known = self._fallbacks[reading].get(other.site)
                shares = other.module == op.module and not other.attributes.keys().isdisjoint(op.attributes)
                if shares and other.site != op.site and known and known.level == RESIZE:
                    op, fallback = other, Fallback(PIN_INPUTS, "shares a stored size with another operation")
                    break
        if fallback is None and self._widths:
            self._leave_stale(op.module)
            return False
        if fallback is None:
            raise SlimcutError(f"No cut of this model can be checked: {Pin.at(op, fault.why)}.")
        self._fallbacks[reading][op.site] = fallback
        self._build()
        return False

    def _leave_stale(self, module: str) -> None:
        """Stop updating the kept widths of the nearest module around a fault that has any, and of its like."""
        owners = {owner(name) for name in self._widths}
        while module and module not in owners:
            module = owner(module)
        kind = type(self.model.get_submodule(module))
        alike = {name for name in self._widths if type(self.model.get_submodule(owner(name))) is kind}
        self._stale |= alike or self._widths
        self._build()

    def _find_fault(self, graph: ChannelGraph, keep: Mask, numerically: bool) -> Fault | None:
        if keep.all():
            return None
        plan = plan_for(graph, keep)
        smaller = cut(self.model, plan)
        for number, trace in enumerate(self._traces):
            runner = smaller if trace.shapes is None else cut(self.model, plan, share=True)  # as it was recorded
            replayed = record(runner, self.example, trace.train, shapes=trace.shapes)
            if fault := first_divergence(graph, number, replayed, keep):
                return fault
        return check_plan(self.model, self.example, plan, graph, keep) if numerically else None


def analyze(model: nn.Module, example: Any, *, unused: Collection[str] = ()) -> ChannelGraph:
    """Find which channels belong together, which are pinned, and why. Print the result to read it.

    `unused` names modules that never run, so that they do not pin the channels that they might have read.
    """
    return Analysis(model, beside(model, example), unused).graph
