"""The one line that says how a command ended, on the terminal and at the top of the page."""

from slimcut.result import Latency, Result, metric_of
from slimcut.units import format_image_size

_NOTABLE = 0.02


def verdict(result: Result, unmet: str = "Not met") -> str:
    before, after, met, metric = result.before, result.after, result.met, metric_of(result)
    if after is None:
        passed = result.accepted
        return f"The acceptance test {'is incomplete' if passed is None else 'passed' if passed else 'failed'}"
    line = unmet if not met else "The budget is met" if result.budget or result.max_drop else "Done"
    if after.image_size != before.image_size:
        old, new = (format_image_size(each.image_size) for each in (before, after))
        line += f" with a {new} px input in place of {old}"
    if (
        result.latency and result.latency.predicted_for and "latency_ms" in (result.budget or ())
    ) or after.predicted_latency_ms:
        line += ", by its predicted latency"
    if after.precision == "int8" and (count := len(after.kept_in_float or ())):
        line += f" (the file is mixed, with {count} layer{'s' * (count > 1)} in fp32)"
    if metric.is_agreement:
        return f"{line}; with no labels, the {metric.name} with the original is {metric.show(after.score)}"
    if before.trained is not False and metric.fall(before.score, after.score) > _NOTABLE + 1e-9:
        return f"{line}, {'but' if met else 'and'} {metric.worsened(before.score, after.score)}"
    return line


def latency_note(timed: Latency) -> str:
    kind = f"predicted for the profiled device ({timed.predicted_for})," if timed.predicted_for else "the median"
    threads = f"{timed.threads} thread{'s' * (timed.threads > 1)}"
    return f"Latency is {kind} in {timed.runtime}, for a batch of {timed.batch} on {threads}"
