"""Find the few nodes that spoil a model when their precision is lowered."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence

from slimcut.progress import progress_bar

_SLIGHT = 1 / 8  # of the tolerance: a set that does less harm is not looked into


def at_fault(sizes: Mapping[str, int], harm: Callable[[Sequence[str]], float], tolerance: float) -> list[str]:
    """The nodes to leave alone so that lowering the rest does no more `harm` than is tolerated.

    Halving the set finds each node's own harm without trying the harmless ones singly. The most harm for the size
    of the weights then goes first, and bisection finds how many are needed.
    """
    harms: dict[str, float] = {}

    def share_out(nodes: Sequence[str], together: float) -> None:
        if len(nodes) == 1 or together <= _SLIGHT * tolerance:
            harms.update(dict.fromkeys(nodes, together / len(nodes)))
            advance(0.85 * len(harms) / len(sizes))
            return
        first, second = nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]
        later = harm(second)
        share_out(second, later)
        share_out(first, together - later if later < together / 2 else harm(first))  # harms add up, roughly

    whole = harm(list(sizes))
    if whole <= tolerance:
        return []
    with progress_bar("finding the layers that must stay fp32") as advance:
        share_out(list(sizes), whole)
        least = 1 + sum(sizes.values()) / len(sizes)  # even a node without weights is slower in float
        ranked = sorted(sizes, key=lambda node: -harms[node] / (sizes[node] + least))
        needed = bisect_left(range(len(ranked)), True, lo=1, key=lambda count: harm(ranked[count:]) <= tolerance)
    return ranked[:needed]
