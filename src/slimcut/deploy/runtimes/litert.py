"""Write a .tflite file with litert-torch. It takes images with their channels last, as LiteRT's layers do.

Every constant is handed over contiguous. The converter knows them by address, and confuses its own passing copies.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from torch import nn

from slimcut.deploy.int8.simulation import Grid, Simulation
from slimcut.deploy.onnx.file import Flat, Inputs, outputs_of, quiet
from slimcut.deploy.onnx.program import Node, Value, in_torch
from slimcut.deploy.runtimes.source import Source
from slimcut.errors import ExportError

_LOWEST, _HIGHEST = -128, 127


class _ChannelsLast(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(*(each.permute(0, 3, 1, 2) if each.ndim == 4 else each for each in inputs))


class _Int8(nn.Module):
    """A simulation with PyTorch's quantisers in it, which the converter fuses into integer layers."""

    def __init__(self, simulation: Simulation) -> None:
        super().__init__()
        stored = {
            name: each.contiguous() if torch.is_tensor(each) else each
            for name, each in simulation.program.stored.items()
        }
        self._simulation = replace(simulation, program=replace(simulation.program, stored=stored))
        self._weights = {
            layer.weight: (
                steps := simulation.steps[layer.weight].flatten().clone(),
                torch.zeros(len(steps)).long(),
                layer.axis,
            )
            for layer in simulation.placement.layers.values()
        }

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        simulation, ops = self._simulation, torch.ops.quantized_decomposed
        program, placement, made = simulation.program, simulation.placement, dict[str, torch.Tensor]()

        def rounded(name: str, value: Value) -> Value:
            if name not in made:
                made[name] = _rounded(value, simulation.grid(name))
            return made[name]

        def step(node: Node, given: list[Value]) -> Sequence[Value]:
            names = placement.reads.get(node, ())
            given = [rounded(*pair) if pair[0] in names else pair[1] for pair in zip(node.inputs, given, strict=True)]
            if layer := placement.layers.get(node):
                settings = *self._weights[layer.weight], -_HIGHEST, _HIGHEST, torch.int8
                given[1] = ops.dequantize_per_channel(ops.quantize_per_channel(given[1], *settings), *settings)
            if (found := in_torch(node, given)) is None and any(map(torch.is_tensor, given)):
                raise ExportError(
                    f"slimcut cannot hand {node.kind} to LiteRT in int8. Take fp16, or another --runtime."
                )
            return program.apply(node, given) if found is None else found

        values = dict(zip(program.inputs, inputs, strict=True))
        for node in program.nodes:
            program.advance(node, values, step)
        return tuple(
            rounded(name, values[name]) if name in placement.grids else values[name] for name in program.outputs
        )


def _rounded(values: torch.Tensor, grid: Grid) -> torch.Tensor:
    ops, settings = torch.ops.quantized_decomposed, (grid.step, _LOWEST - grid.first, _LOWEST, _HIGHEST, torch.int8)
    rounded: torch.Tensor = ops.dequantize_per_tensor(ops.quantize_per_tensor(values, *settings), *settings)
    return rounded


def convert(source: Source) -> dict[str, bytes]:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # it changes no file, and would be announced
    with quiet():
        converter = import_module("litert_torch")
        converter.config.show_progress, static = False, None
        if source.simulation:
            pt2e = import_module("litert_torch.quantize.pt2e_quantizer")
            quantiser = pt2e.PT2EQuantizer().set_global(pt2e.get_symmetric_quantization_config(is_per_channel=True))
            static = import_module("litert_torch.quantize.quant_config").QuantConfig(pt2e_quantizer=quantiser)
        model = _Int8(source.simulation) if source.simulation else _warmed(source.flat, source.inputs)
        inputs = tuple(each.permute(0, 2, 3, 1).contiguous() if each.ndim == 4 else each for each in source.inputs)
        content = converter.convert(_ChannelsLast(model).eval(), inputs, quant_config=static).model_content()
        if source.precision == "fp16":
            library = import_module("ai_edge_quantizer")
            halver = library.Quantizer(bytearray(content))
            halver.add_weight_only_config(
                ".*", library.qtyping.TFLOperationName.ALL_SUPPORTED, 16, algorithm_key="float_casting"
            )
            content = halver.quantize(enable_progress_report=False).quantized_model
    return {".tflite": bytes(content)}


def _warmed(flat: Flat, inputs: Inputs) -> Flat:
    """Whatever it caches by its input's shape is then there, and no stand-in of the converter's gets into it."""
    outputs_of(flat, *inputs)
    for each in (*flat.parameters(), *flat.buffers()):
        each.data = each.data.contiguous()
    return flat
