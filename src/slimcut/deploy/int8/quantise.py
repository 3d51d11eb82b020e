"""From a float graph to a simulation that is wholly in 8 bits, unless that cannot be made good enough."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

import torch

from slimcut.deploy.int8.distil import Lessons, distilled
from slimcut.deploy.int8.equalise import as_if_equalised, equalised
from slimcut.deploy.int8.gates import with_plain_gates
from slimcut.deploy.int8.placement import Placement, Scheme, place
from slimcut.deploy.int8.ranges import Range, find_ranges
from slimcut.deploy.int8.refit import refitted, rounded
from slimcut.deploy.int8.simulation import Simulation
from slimcut.deploy.onnx.file import Inputs
from slimcut.deploy.onnx.layers import layers_of
from slimcut.deploy.onnx.program import Program
from slimcut.deploy.samples import Samples
from slimcut.errors import SlimcutError
from slimcut.progress import log, progress_bar

_SAME = 1e-3  # the distance up to which an equalised network counts as the one that it was


@dataclass(frozen=True)
class Quantised:
    simulation: Simulation
    floats: Collection[str] = ()  # the layers that had to be given up
    steps: int = 0  # of distilling


def _placed(program: Program, scheme: Scheme, keep: Collection[str], inputs: Inputs) -> tuple[Program, Placement]:
    program = with_plain_gates(program, inputs) if scheme.plain_gates else program
    if not (placement := place(program, scheme, keep)).layers:
        raise SlimcutError("No layer with weights can be int8: all are kept in fp32. Export as fp32.")
    return program, placement


@torch.no_grad()
def sketched(
    program: Program, scheme: Scheme, keep: Collection[str], inputs: Inputs, planned: Collection[str] = ()
) -> Simulation:
    """With the form of the real thing and none of its accuracy, for measuring."""
    program, placement = _placed(as_if_equalised(program, scheme.between, planned, inputs), scheme, keep, inputs)
    ranges = find_ranges(program, placement, [inputs], None)
    return rounded(program, placement, {name: each.extremes for name, each in ranges.items()})


@torch.no_grad()
def balanced(
    original: Program, scheme: Scheme, keep: Collection[str], samples: Samples, planned: Collection[str] | None = None
) -> tuple[Program, list[str]]:
    """What `equalised` gives, if that computes the same on the held-out samples."""
    with progress_bar("equalising channels"):
        some = samples.batches[: max(1, len(samples.batches) // 4)]
        program, names = equalised(original, place(original, scheme, keep), some, samples.distance, planned)
        return (program, names) if samples.harm(program) < _SAME else (original, [])


@torch.no_grad()
def quantised(
    original: Program,
    scheme: Scheme,
    keep: Collection[str],
    samples: Samples,
    will_do: Callable[[Simulation], bool],
    lessons: Lessons | None = None,
    planned: Collection[str] | None = None,
) -> Quantised:
    """`keep` names the layers that stay float in any case. `planned` is as for `equalised`."""
    batches, distance = samples.batches, samples.distance
    program = balanced(original, scheme, keep, samples, planned)[0]
    with progress_bar("choosing ranges"):
        program, whole = _placed(program, scheme, keep, batches[0])
        ranges = find_ranges(program, whole, batches[: 3 * len(batches) // 4 + 1], distance)

    def fitted(floats: Collection[str]) -> Simulation:
        placement = place(program, scheme, {*keep, *floats})
        own = {name: ranges[whole.grids[name]] for name in placement.grids.values()}
        mended = refitted(program, placement, {name: each.best for name, each in own.items()}, batches, distance)
        plain = rounded(program, placement, {name: each.extremes for name, each in own.items()})
        return min(plain, mended, key=samples.harm)

    simulation, steps = fitted(()), 0
    if lessons:
        simulation, steps = distilled(simulation, original, distance, lessons)
    if will_do(simulation):
        return Quantised(simulation, steps=steps)
    for floats in _more_and_more(program, whole, ranges):
        log.info(f"That loses too much in int8. Trying with {len(floats)} of {len(whole.layers)} layers in fp32...")
        if will_do(mixed := fitted(floats)):
            return Quantised(mixed, floats)
    log.info("No layers in fp32 make up for it, so all are int8.")
    return Quantised(simulation, steps=steps)


def _more_and_more(program: Program, placement: Placement, ranges: Mapping[str, Range]) -> Iterator[list[str]]:
    """Sets of layers, each at least twice the last: those around the most harmful tensors. One always stays out."""
    names, every = {node: layer.name for node, layer in placement.layers.items()}, layers_of(program)
    order, floats, tried = {node: at for at, node in enumerate(program.nodes)}, dict[str, None](), 0
    for root in sorted(ranges.keys() - program.stored.keys(), key=lambda name: (-ranges[name].harm, name)):
        tensors = {name for name, each in placement.grids.items() if each == root}
        around = [node for node in names if node.inputs[0] in tensors]
        maker = program.makers.get(root) if placement.scheme.between else None
        while maker and maker not in every:
            maker = max(filter(None, map(program.makers.get, maker.inputs)), key=order.__getitem__, default=None)
        more = floats | dict.fromkeys(names[node] for node in (maker, *around) if node in names)
        if len(more) < len(set(names.values())) and len(floats := more) >= max(1, 2 * tried):
            tried = len(floats)
            yield list(floats)
    if len(floats) > tried:
        yield list(floats)
