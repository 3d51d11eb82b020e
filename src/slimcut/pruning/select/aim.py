"""Correct a plan by what the cut model really costs.

File headers, folded biases and the runtime's quirks are not in the prediction. So they are measured, and the next plan
leaves room for them.
"""

from slimcut.pruning.budget import TOLERANCE, Budget
from slimcut.pruning.costs import Cost

_CORRECTIONS = 4
# A timing is noisy, and will be taken again on the finished file. As shares of the limit:
_FASTEST, _AIMED, _SLOWEST = 0.92, 0.95, 0.975


class Aim:
    def __init__(self, budget: Budget, overhead: float) -> None:
        """`overhead` is a first guess at the bytes that the files hold beside their tensors."""
        self._budget = budget
        self._unforeseen = {key: max(0, overhead) * (key == "bytes") for key in budget.limits}
        self._corrections = 0

    @property
    def room(self) -> Budget:
        """What the next plan may be predicted to cost."""
        limits = self._budget.limits.items()
        return Budget(
            {key: limit * (_AIMED if key == "latency_ms" else 1) - self._unforeseen[key] for key, limit in limits}
        )

    def is_under(self, cost: Cost) -> bool:
        return all(load <= (_SLOWEST if key == "latency_ms" else 1) for key, load in self._budget.loads(cost).items())

    def is_close(self, cost: Cost) -> bool:
        loads = self._budget.loads(cost).items()
        return any(load >= (_FASTEST if key == "latency_ms" else 1 - TOLERANCE) for key, load in loads)

    def settles(self, predicted: Cost, measured: Cost) -> bool:
        """Whether this cut will do. If not, `room` changes."""
        found = {key: measured.as_dict()[key] - predicted.as_dict()[key] for key in self._unforeseen}
        under = self.is_under(measured)
        self._corrections += 1
        if under and (self.is_close(measured) or found == self._unforeseen or self._corrections >= _CORRECTIONS):
            return True
        if self._corrections > 1 and not under:  # the room only shrinks now, so the search ends
            found = {key: max(each, self._unforeseen[key]) for key, each in found.items()}
        self._unforeseen = found
        return False
