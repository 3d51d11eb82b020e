"""Record a real forward pass, one dispatched operation at a time."""

import copy
import dis
import math
import random
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, count, pairwise
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from slimcut.errors import SlimcutError, first_line, raise_if_out_of_memory
from slimcut.graph._dispatch import TorchDispatchMode, schema_of, storage_of
from slimcut.graph.example import call, reshaped, tensors_in
from slimcut.graph.frozen_norms import with_frozen_gammas
from slimcut.graph.kernels import PlainKernels
from slimcut.graph.state import is_size, modes, stored_tensors
from slimcut.graph.trace import STILL_STORED, ModuleCall, Op, Part, Trace, Value

Intercept = Callable[[Op, dict[str, Any], Callable[..., Any]], Any]
"""Runs in place of each operation. It gets the Op (no outputs yet), the real arguments, and `run(**changed)`."""

# The dispatcher never sees these, though they hand a tensor's contents to code that may depend on its width.
_ESCAPES = {"numpy", "__array__", "tolist", "data_ptr", "__dlpack__", "untyped_storage", "storage"}
_SHAPE_QUERIES = {torch.Tensor.shape.__get__, torch.Tensor.size, torch.Tensor.numel, torch.Tensor.__len__}  # type: ignore[attr-defined]
_MOST_PARTS = 4
_FOLDERS = re.compile(r"(?<![\w.])(?:[A-Z]:)?(?:[/\\][^\s/\\]+)+[/\\]")  # of an absolute path
_TORCH = str(Path(torch.__file__).parent / "_")[:-1]
_GRAPH = str(Path(__file__).parent / "_")[:-1]


class Interrupt(BaseException):
    """Raised by an Intercept to leave the pass; the model's own `except Exception` cannot swallow it."""


class _Recorder(TorchDispatchMode):
    def __init__(self, model: nn.Module, intercept: Intercept | None, follow: bool = True) -> None:
        """Without `follow`, only stored tensors keep their Value, and the others are free to be released."""
        super().__init__()
        self._follow = follow
        self.ops: list[Op] = []
        self.calls: list[ModuleCall] = []
        self.shape_readers: set[tuple[str, CodeType]] = set()
        self._open: list[ModuleCall] = []
        self._intercept = intercept
        self._modules = dict(model.named_modules())
        self._names = {id(tensor): name for name, tensor in stored_tensors(model).items()}
        self._known: dict[int, tuple[torch.Tensor, Value]] = {}  # holding each tensor keeps its id() unique
        self._ids = count()

    def _new(
        self, tensor: torch.Tensor, name: str | None = None, transposed: bool = False, part: Part | None = None
    ) -> Value:
        name = self._names.get(id(tensor), name)
        value = Value(next(self._ids), tuple(tensor.shape), storage_of(tensor), name, transposed, part)
        if name or self._follow:
            self._known[id(tensor)] = tensor, value
        return value

    def value(self, tensor: torch.Tensor) -> Value:
        known = self._known.get(id(tensor))
        return known[1] if known else self._new(tensor)

    def _plain(self, argument: Any, inputs: list[Value]) -> Any:
        if isinstance(argument, torch.Tensor):
            inputs.append(self.value(argument))
            return inputs[-1]
        if isinstance(argument, list | tuple):
            return tuple(self._plain(item, inputs) for item in argument)
        return argument

    def _op(self, name: str, args: dict[str, Any], pointwise: bool, data_dependent: bool) -> Op:
        inputs: list[Value] = []
        plain = {key: self._plain(argument, inputs) for key, argument in args.items()}
        module = self._open[-1].name if self._open else ""
        source, read = _source()
        held = vars(self._modules[module])
        attributes = {
            key: tuple(held[key]) if isinstance(held[key], list) else held[key]
            for key in read
            if is_size(held.get(key))
        }
        return Op(name, plain, tuple(inputs), (), module, source, pointwise, data_dependent, attributes)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = schema_of(func), kwargs or {}
        named = {**schema.defaults, **dict(zip(schema.defaults, args, strict=False)), **kwargs}
        op = self._op(schema.name, named, schema.pointwise, schema.data_dependent)
        self.ops.append(op)  # stays without outputs if the call raises

        def run(**changed: Any) -> Any:
            return func(*(changed.get(key, arg) for key, arg in zip(schema.defaults, args, strict=False)), **kwargs)

        result = self._intercept(op, named, run) if self._intercept else func(*args, **kwargs)
        if op.name in STILL_STORED and (stored := op.inputs[0]).name:
            transposed = stored.transposed ^ (op.name == "t" and result.ndim == 2)
            outputs = [self._new(result, stored.name, transposed, stored.part)]
        elif parts := _parts(op, result):
            outputs = [self._new(each, op.inputs[0].name, part=part) for each, part in zip(result, parts, strict=True)]
        else:
            outputs = [self._new(tensor) for tensor in tensors_in(result)]
        self.ops[-1] = replace(op, outputs=tuple(outputs))
        return result

    def escape(self, name: str, tensor: torch.Tensor) -> None:
        self.ops.append(self._op(f"Tensor.{name}", {"self": tensor}, False, True))

    def note_shape_reader(self, code: CodeType) -> None:
        if self._open and not code.co_filename.startswith((_TORCH, _GRAPH)):
            self.shape_readers.add((self._open[-1].name, code))

    def enter(self, name: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs = tuple(self.value(tensor) for tensor in tensors_in((args, kwargs)))
        self._open.append(ModuleCall(name, inputs, len(self.ops), len(self.ops)))

    def leave(self, _module: nn.Module, _args: Any, result: Any) -> None:
        first, count = (result[0], len(result)) if type(result) is tuple and result else (result, 0)
        if self._open:
            results = count if isinstance(first, torch.Tensor) else None
            self.calls.append(replace(self._open.pop(), stop=len(self.ops), results=results))


def _parts(op: Op, results: Any) -> list[Part]:
    """Empty unless the operation splits a stored matrix into a few sets of rows."""
    whole = op.inputs[0] if op.name in ("split", "split_with_sizes") and not op.args["dim"] else None
    if not whole or not whole.name or len(whole.shape) != 2 or whole.transposed or whole.part:
        return []
    bounds = [0, *accumulate(map(len, results))]
    unit = math.gcd(*bounds) or 1
    parts = [Part(start // unit, stop // unit, bounds[-1] // unit) for start, stop in pairwise(bounds)]
    return parts if 1 < parts[0].of <= _MOST_PARTS else []


class _EscapeGuard(PlainKernels):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _ESCAPES and isinstance(args[0], torch.Tensor):
            self._recorder.escape(name, args[0])
        elif func in _SHAPE_QUERIES:
            frame = sys._getframe(1)
            while name == "__len__" and frame.f_back and frame.f_code.co_filename.startswith(_TORCH):
                frame = frame.f_back
            self._recorder.note_shape_reader(frame.f_code)
        return super().__torch_function__(func, types, args, kwargs)


def _source() -> tuple[str, frozenset[str]]:
    """The innermost line of the model's own code, or of torch.nn if the model has no code of its own.

    With it come the names of the attributes that the running expression reads.
    """
    frame: FrameType | None = sys._getframe(1)
    fallback = ""
    while frame and frame.f_code is not call.__code__:
        file = frame.f_code.co_filename
        if not file.startswith((_TORCH, _GRAPH)):
            return _place(frame), _attributes_read(frame.f_code, frame.f_lasti)
        if not fallback and frame.f_code.co_name == "forward":
            fallback = _place(frame)
        frame = frame.f_back
    return fallback, frozenset()


def _place(frame: FrameType) -> str:
    return f"{_within_package(frame.f_code.co_filename, frame.f_globals.get('__package__') or '')}:{frame.f_lineno}"


@cache
def _within_package(file: str, package: str) -> str:
    """Pins end up in reports, which should not tell where things lie on this machine."""
    return "/".join([*filter(None, package.split(".")), Path(file).name])


@cache
def _attributes_read(code: CodeType, offset: int) -> frozenset[str]:
    first, last, *_ = list(code.co_positions())[offset // 2]  # an instruction takes two bytes
    return frozenset(
        each.argval
        for each in dis.get_instructions(code)
        if each.opname == "LOAD_ATTR"
        and each.positions
        and (first or 0) <= (each.positions.lineno or -1) <= (last or 0)
    )


@contextmanager
def _repeatable(example: Any) -> Iterator[None]:
    """The same operations and random draws on every pass, with the caller's generators left as they were."""
    devices = {tensor.device for tensor in tensors_in(example) if tensor.is_cuda}
    state = random.getstate()
    with ExitStack() as stack:
        stack.callback(random.setstate, state)
        stack.enter_context(torch.random.fork_rng(devices))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for kind in {"cpu", *(device.type for device in devices)}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        random.seed(0)
        torch.default_generator.manual_seed(0)
        yield


def record(
    model: nn.Module,
    example: Any,
    train: bool = False,
    intercept: Intercept | None = None,
    results: list[torch.Tensor] | None = None,
    shapes: tuple[tuple[int, ...], ...] | None = None,
    follow: bool = True,
) -> Trace:
    """Run the model once. If it raises, the trace holds what ran and the error. Its outputs go to `results`.

    BatchNorm stays in eval mode even with `train`, so statistics are untouched and one sample is enough. With `shapes`,
    the example is brought to them. Without `follow`, no feature map is held, and the trace shows only which code ran.
    """
    recorder = _Recorder(model, intercept, follow)
    result, error = None, None
    with _repeatable(example), modes(model, train=train), ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                raise SlimcutError(
                    f"{name or 'The model'} is TorchScript, which cannot be resized. Pass it unscripted."
                )
            hooks.enter_context(
                module.register_forward_pre_hook(partial(recorder.enter, name), with_kwargs=True, prepend=True)
            )
            hooks.enter_context(module.register_forward_hook(recorder.leave, always_call=True))
        example = _own(example) if shapes is None else reshaped(example, shapes)
        try:
            with sdpa_kernel(SDPBackend.MATH), _EscapeGuard(recorder), recorder:
                result = call(model, example)
        except Exception as raised:
            raise_if_out_of_memory(raised)
            error = _FOLDERS.sub("", first_line(raised))
    if results is not None:
        results.extend(tensors_in(result))
    outputs = tuple(recorder.value(tensor) for tensor in tensors_in(result))
    ops = with_frozen_gammas(model, recorder.ops)
    return Trace(ops, tuple(recorder.calls), outputs, train, error, shapes, frozenset(recorder.shape_readers))


def watch(
    model: nn.Module,
    batch: Any,
    intercept: Intercept | None = None,
    gradients: bool = False,
    train_norms: bool = False,
    half: bool = False,
) -> list[torch.Tensor]:
    """Run a batch of real data in eval mode and return the outputs. Unlike `record`, it holds on to no feature map.

    With `half`, layers on the CPU run in bfloat16. Attention stays fused, unless an intercept wants `gradients`.
    """
    with _repeatable(batch), modes(model, train=False, train_norms=train_norms), torch.set_grad_enabled(gradients):
        batch = _own(batch)
        try:
            with torch.autocast("cpu", torch.bfloat16, half, cache_enabled=False), ExitStack() as stack:
                if intercept:
                    stack.enter_context(sdpa_kernel(SDPBackend.MATH) if gradients else nullcontext())
                    stack.enter_context(PlainKernels())
                    stack.enter_context(_Recorder(model, intercept, follow=False))
                return list(tensors_in(call(model, batch)))
        except SlimcutError:
            raise
        except Exception as error:
            raise_if_out_of_memory(error)
            raise SlimcutError(f"The model does not run on a batch of `data` ({first_line(error)}).") from error


def _own(example: Any) -> Any:
    """A copy, since the model may write to its input."""
    return copy.deepcopy(example, {id(tensor): tensor.detach().clone() for tensor in tensors_in(example)})


def record_eval(model: nn.Module, example: Any) -> Trace:
    """The eval-mode pass, which must succeed."""
    if not isinstance(model, nn.Module):
        raise SlimcutError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors_in(example))
    if not shapes:
        raise SlimcutError(
            "The example holds no tensor. Pass an input for the model, such as torch.randn(1, 3, 32, 32)."
        )
    trace = record(model, example)
    if trace.error:
        raise SlimcutError(f"The model does not run on an input of shape {shapes} ({trace.error}).")
    return trace


def record_modes(model: nn.Module, example: Any) -> tuple[Trace, ...]:
    """The eval-mode pass, then the train-mode pass if it differs."""
    first, second = record_eval(model, example), record(model, example, train=True)

    def outline(trace: Trace) -> list[Any]:
        steps = [(op.site, [(value.id, value.name) for value in op.inputs]) for op in trace.ops]
        return [steps, [value.id for value in trace.outputs], trace.error]

    return (first,) if outline(first) == outline(second) else (first, second)
