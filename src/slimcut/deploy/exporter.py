"""Write, weigh and time models as the files that they will be deployed as."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from slimcut.card import card_of, updated
from slimcut.deploy.checkpoint import serialise
from slimcut.deploy.export import Care, Export, export, multiplications
from slimcut.deploy.measure import Timing, timings
from slimcut.deploy.onnx import fp16
from slimcut.deploy.onnx.file import inputs_of
from slimcut.deploy.onnx.layer_times import layer_times
from slimcut.deploy.onnx.tracing import Tracer
from slimcut.deploy.profiles.profile import read_profile
from slimcut.deploy.runnable import Runnable
from slimcut.deploy.runtimes.converted import opened
from slimcut.deploy.runtimes.runners import vector_floats
from slimcut.deploy.target import WEIGHT_BYTES, Target
from slimcut.errors import ExportError, SlimcutError
from slimcut.graph.example import batch_size, resized
from slimcut.graph.trace import Trace, owner, within
from slimcut.models.heads import find_heads
from slimcut.models.identify import identify
from slimcut.pruning.calibration import Calibration, default_samples
from slimcut.pruning.costs import Gauge, LayerTime, count_params
from slimcut.pruning.distance import Distance

_HEAD_SHARE = 0.05  # of the parameters: a larger head would take much of what fp16 saves
_FEWEST_SAMPLES = 64
_CAREFUL_ROUNDS = 30


def _named_layers(model: nn.Module, patterns: Iterable[str]) -> Iterator[str]:
    layers = [owner(name) for name, each in model.named_parameters() if each.ndim > 1]
    for pattern in patterns:
        found = [name for name in layers if pattern and (within(name, pattern) or fnmatchcase(name, pattern))]
        if not found:
            nearest = ", ".join(difflib.get_close_matches(pattern, layers, 3, 0))
            raise SlimcutError(f"The model has no layer called {pattern!r} to keep. The nearest names are {nearest}.")
        yield from found


class Exporter:
    """For one network and its cuts. A layer that one export had to keep in float32 stays so in the later ones.

    `example` may be None if only `saved` is needed.
    """

    def __init__(
        self, model: nn.Module, example: Any, target: Target, onnx_optional: bool = False, tracer: Tracer | None = None
    ) -> None:
        """With `onnx_optional`, a model that ONNX cannot hold has the size of the only file there can be."""
        self.target, self._example, self._onnx_optional = target, example, onnx_optional
        self.tracer, self._size = tracer or Tracer(target.free_size), card_of(model).image_size
        self.kept: dict[str, str] = {}  # with the reasons
        self.planned: list[str] | None = None  # see `plan_equalising`
        self._heads: list[str] = []
        if target.precision != "fp32":
            if any(each.is_floating_point() and each.dtype != torch.float32 for each in model.parameters()):
                raise SlimcutError(f"{target.precision} files are made from a float32 model. Call model.float() first.")
            self.kept = dict.fromkeys(_named_layers(model, target.keep_float), "it was named")
        if target.precision == "fp16" and not target.engine.convert:
            last = [owner(name) for name, each in model.named_parameters() if each.ndim > 1][-1:]
            self._heads = last if example is None else find_heads(model, example)
        self.threads = target.threads
        self.profile = None if target.profile is None else read_profile(target.profile).of(model, example, target)
        self.uncut: Callable[[], object] | None = None
        self.uncut_ms = 0.0

    def _example_for(self, model: nn.Module) -> Any:
        card = card_of(model)
        return resized(self._example, card.shape) if card.full_size and card.image_size != self._size else self._example

    def _kept_in(self, model: nn.Module) -> dict[str, str]:
        """A head's share is judged on the model at hand, so that a cut is planned as it will later be written."""
        most = _HEAD_SHARE * count_params(model)
        small = (name for name in self._heads if count_params(model.get_submodule(name)) <= most)
        return dict.fromkeys(small, "it is the last layer") | self.kept

    def saved(self, model: nn.Module, **preprocessing: Any) -> bytes:
        """The safetensors file. Only fp16 changes it, and BatchNorm and biases stay float32."""
        weights = model.named_parameters() if self.target.precision == "fp16" else ()
        kept = self._kept_in(model)
        halved = {name for name, each in weights if each.ndim > 1 and owner(name) not in kept and fp16.fits(each)}
        return serialise(model, updated(identify(model), preprocessing), halved)

    @property
    def samples(self) -> int:
        """How many calibrate an export. An eighth as many again are drawn to compare it on."""
        usual = 0 if self.target.precision == "fp32" else default_samples(self._example) // 4
        return max(_FEWEST_SAMPLES, usual)

    def exported(
        self, model: nn.Module, data: Iterable[Any] | None, distance: Distance | None = None, care: Care | None = None
    ) -> Export:
        """The files, calibrated and compared with the model on `data`, or else on the example."""
        if data is None and self.target.precision == "fp32":
            return self.stand_in(model)
        example = self._example_for(model)
        calibration = Calibration([example] if data is None else data, example, self.samples, distance)
        result = export(
            model,
            example,
            self.target,
            self._kept_in(model),
            calibration,
            self.tracer,
            replace(care or Care(), planned=self.planned),
        )
        self.kept |= result.kept
        return replace(result, kept=self._kept_in(model))

    def plan_equalising(self, model: nn.Module, data: Iterable[Any], distance: Distance) -> None:
        """Settle on the uncut model where int8 takes more multiplications, so that its cuts are measured with them."""
        calibration = Calibration(data, self._example, self.samples, distance)
        self.planned = multiplications(model, self._example, self.target, self.kept, calibration, self.tracer)

    def stand_in(self, model: nn.Module) -> Export:
        """As large and as fast as the real files, and in fp32 the same."""
        return export(
            model,
            self._example_for(model),
            self.target,
            self._kept_in(model),
            None,
            self.tracer,
            Care(planned=self.planned),
        )

    def opened(self, export: Export) -> Runnable:
        return opened(self.target.engine, export.files, self.threads)

    def counted(self, saved: int, exported: int) -> int:
        """What a size budget counts of the safetensors file's size and the runtime's files'."""
        return exported if self.target.precision == "int8" or self.target.engine.convert else max(saved, exported)

    def size(self, model: nn.Module) -> int:
        saved = len(self.saved(model))
        try:
            return self.counted(saved, self.stand_in(model).size)
        except ExportError:
            if self._onnx_optional and self.target.precision != "int8":
                return saved
            raise

    def timings(self, calls: Sequence[Callable[[], object]]) -> list[Timing]:
        """Side by side, and for longer where a budget depends on it."""
        return timings(calls, _CAREFUL_ROUNDS) if self.uncut else timings(calls)

    def anchor(self, model: nn.Module) -> None:
        """Time the uncut model, against which its cuts are then timed, so that a busy spell cancels out."""
        if self.profile:
            self.uncut_ms = self.latency(model)
            return
        self.uncut, self._uncut_outline = self._timed_call(model), (count_params(model), card_of(model).image_size)
        self.uncut_ms = self.timings([self.uncut])[0].median

    def _timed_call(self, model: nn.Module) -> Callable[[], object]:
        return self.opened(self.stand_in(model)).timed(*self.timed_inputs(model))

    def timed_inputs(self, model: nn.Module) -> Sequence[torch.Tensor]:
        return inputs_of(model, self._example_for(model), self.target.latency_batch)

    def latency(self, model: nn.Module) -> float:
        if self.profile:
            return self.profile.latency(model, self._example_for(model))
        assert self.uncut
        if (count_params(model), card_of(model).image_size) == self._uncut_outline:
            return self.uncut_ms
        uncut, cut = self.timings([self.uncut, self._timed_call(model)])
        return self.uncut_ms * cut.median / uncut.median

    @property
    def gauge(self) -> Gauge:
        def times(trace: Trace) -> dict[str, LayerTime]:
            if self.profile:
                return self.profile.layer_times(trace, batch_size(self._example))
            return layer_times(trace, batch_size(self._example), self.target.latency_batch, self.threads)

        multiple = self.profile.multiple if self.profile else self.target.engine.multiples[vector_floats()]
        return Gauge(
            self.size, WEIGHT_BYTES[self.target.precision], self.latency, times, self._kept_in, multiple=multiple
        )
