"""One export: trace the model, lower its precision, convert it for its runtime, and compare the result with it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import onnx
from torch import nn

from slimcut.card import card_of
from slimcut.deploy.int8.distil import Lessons
from slimcut.deploy.int8.equalise import allowance
from slimcut.deploy.int8.qdq import as_qdq
from slimcut.deploy.int8.quantise import balanced, quantised, sketched
from slimcut.deploy.int8.simulation import Simulation
from slimcut.deploy.onnx.file import Flat, Inputs, as_file, inputs_of, outputs_of, require_same_outputs
from slimcut.deploy.onnx.halving import halved, overflowing
from slimcut.deploy.onnx.layers import layers_of, with_own_biases
from slimcut.deploy.onnx.program import Program
from slimcut.deploy.onnx.tracing import Tracer, require_within_limit
from slimcut.deploy.runnable import Runnable
from slimcut.deploy.runtimes.converted import Files, converted, opened
from slimcut.deploy.runtimes.source import Source
from slimcut.deploy.samples import Samples
from slimcut.deploy.target import Target
from slimcut.errors import ExportError
from slimcut.graph.activation import final_activation
from slimcut.pruning.calibration import Calibration
from slimcut.pruning.pruner import plain_modes

# Of the distance, where no score can judge int8. MobileNetV3-small, at 0.11, loses under a point.
_SCORES_TOLERANCE, _TOLERANCE = 0.2, 0.03
_HALF_TOLERANCE = 0.02  # relative to the size of the outputs
_FAITHFUL, _SLACK = 3.0, 0.01  # a runtime's int8 may be so many times as far off as ours, and that much further


@dataclass(frozen=True)
class Care:
    """What a lower precision is held to, and given."""

    strictness: float = 1  # divides fp16's tolerance
    will_do: Callable[[Runnable], bool] | None = None  # for an int8 file; by default its distance decides
    lessons: Lessons | None = None
    planned: Collection[str] | None = None  # the only places at which equalising may add a multiplication


@dataclass(frozen=True)
class Export:
    onnx: bytes  # for another runtime, the graph that its files come from
    files: Files  # that the runtime opens
    kept: Mapping[str, str] = field(default_factory=dict)  # the layers that stay float32, with the reason
    steps: int = 0  # of distilling
    spare: int = 0  # the bytes that calibration may still add

    @property
    def size(self) -> int:
        return sum(map(len, self.files.values())) + self.spare


@plain_modes()
def export(
    model: nn.Module,
    example: Any,
    target: Target,
    keep: Collection[str],
    data: Calibration | None,
    tracer: Tracer,
    care: Care,
) -> Export:
    """The layers in `keep` stay float32. The result is compared with the model on samples that did not calibrate it.

    Without `data`, a lower precision is neither calibrated nor compared: such a file is good only for measuring.
    """
    require_within_limit(model)
    flat, runtime, inputs = Flat(model, example), target.engine, inputs_of(model, example)
    card = replace(card_of(model), activation=final_activation(flat, tuple(inputs)))
    graph = tracer.graph(flat, check := (data.held_out or data.head)[0] if data else example)
    samples = _samples(flat, data) if data and target.precision != "fp32" else None

    def written(graph: onnx.ModelProto, simulation: Simulation | None = None) -> Export:
        content = as_file(graph, card, target.free_size)
        source = Source(flat, inputs_of(model, example, 1), graph, target.precision, simulation)
        return Export(content, converted(runtime, source, card) if runtime.convert else {".onnx": content})

    if target.precision == "int8":
        return _int8(with_own_biases(Program.of(graph)), target, keep, inputs, samples, care, written)
    if target.precision == "fp16" and not runtime.convert:
        graph, kept = halved(graph, keep, inputs, samples, care.strictness)
        return replace(written(graph), kept=kept)
    for name in overflowing(graph, samples) if samples else ():
        raise ExportError(
            f"{name} is out of float16's range, and {runtime.title} lowers every layer. Take fp32 or int8."
        )
    result = written(graph)
    if runtime.convert:
        tolerance = {"tolerance": _HALF_TOLERANCE} if target.precision == "fp16" else {}
        run = opened(runtime, result.files, target.threads)
        require_same_outputs(flat, run, *inputs_of(model, check), maker=runtime.title, **tolerance)
    return result


def _samples(flat: Flat, data: Calibration) -> Samples:
    batches, checks = (
        [inputs_of(flat.model, each) for each in part] for part in (data.head, data.held_out or data.head)
    )
    return Samples(batches, checks, [outputs_of(flat, *each) for each in checks], data.distance)


@plain_modes()
def multiplications(
    model: nn.Module, example: Any, target: Target, keep: Collection[str], data: Calibration, tracer: Tracer
) -> list[str]:
    """The places at which equalising this model adds one."""
    program = with_own_biases(Program.of(tracer.graph(flat := Flat(model, example), example)))
    return (
        balanced(program, target.scheme, keep, _samples(flat, data))[1]
        if allowance(program, target.scheme.between)
        else []
    )


def _int8(
    program: Program,
    target: Target,
    keep: Collection[str],
    inputs: Inputs,
    samples: Samples | None,
    care: Care,
    written: Callable[[onnx.ModelProto, Simulation], Export],
) -> Export:
    scheme, runtime = target.scheme, target.engine
    lacking = (each.name for each in layers_of(program).values() if scheme.lacks(each, program.stored[each.weight]))
    kept = {name: f"{runtime.title} has no int8 form for it" for name in lacking if name not in keep}
    if samples is None:
        sketch = sketched(program, scheme, {*keep, *kept}, inputs, care.planned or ())
        spare = allowance(program, scheme.between) if care.planned is None else 0
        return replace(written(as_qdq(sketch), sketch), kept=kept, spare=spare)

    @cache
    def checked(simulation: Simulation) -> tuple[Export, Runnable, float]:
        result = written(as_qdq(simulation), simulation)
        run = opened(runtime, result.files, target.threads)
        if (harm := samples.harm(lambda each: run(*each))) > _FAITHFUL * samples.harm(simulation) + _SLACK:
            raise ExportError(
                f"{runtime.title} does not compute this model in int8 as it was calibrated. Take fp16 or fp32."
            )
        return result, run, harm

    def will_do(simulation: Simulation) -> bool:
        (_, run, harm), first = checked(simulation), samples.wanted[0][0]
        return care.will_do(run) if care.will_do else harm <= (_SCORES_TOLERANCE if first.ndim == 2 else _TOLERANCE)

    found = quantised(program, scheme, {*keep, *kept}, samples, will_do, care.lessons, care.planned)
    kept |= dict.fromkeys(found.floats, "with it in int8, too much is lost")
    return replace(checked(found.simulation)[0], kept=kept, steps=found.steps)
