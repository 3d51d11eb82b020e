"""An ONNX graph as plain data that PyTorch runs, so that it can be changed, differentiated and written again."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from slimcut.deploy.onnx.operations import OPERATIONS, SETTINGS_FROM
from slimcut.deploy.runtimes.runners import onnx_session

Value = Any
"""A tensor if it is float32 data, and else NumPy's array, or a list of those."""


@dataclass(frozen=True, eq=False)
class Node:
    proto: onnx.NodeProto
    alone: list[Any] = field(default_factory=list)  # its session in ONNX Runtime, once it has needed one

    @classmethod
    def of(cls, kind: str, inputs: Sequence[str], output: str, **settings: Any) -> "Node":
        return cls(helper.make_node(kind, inputs, [output], f"node_{output}", **settings))

    def reading(self, inputs: Sequence[str]) -> "Node":
        proto = copy.deepcopy(self.proto)
        proto.input[:] = inputs
        return Node(proto)

    @cached_property
    def kind(self) -> str:
        return self.proto.op_type

    @cached_property
    def inputs(self) -> list[str]:
        """Also what its subgraphs take from outside."""
        return [*self.proto.input, *dict.fromkeys(_captured(self.proto))]

    @cached_property
    def outputs(self) -> list[str]:
        return list(self.proto.output)

    @property
    def output(self) -> str:
        return self.outputs[0]

    @cached_property
    def settings(self) -> dict[str, Any]:
        given = {each.name: helper.get_attribute_value(each) for each in self.proto.attribute}
        given |= {"num_outputs": len(self.outputs)} if self.kind == "Split" else {}
        return {key: each.decode() if isinstance(each, bytes) else each for key, each in given.items()}


def _captured(node: onnx.NodeProto) -> Iterator[str]:
    for graph in (each.g for each in node.attribute if each.HasField("g")):
        own = {"", *(each.name for each in graph.input), *(each.name for each in graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        yield from (name for inner in graph.node for name in (*inner.input, *_captured(inner)) if name not in own)


Step = Callable[[Node, list[Value]], Sequence[Value]]


def as_value(array: Any) -> Value:
    return torch.tensor(array) if getattr(array, "dtype", None) == np.float32 else array


def as_array(value: Value) -> Any:
    return value.detach().cpu().contiguous().numpy() if torch.is_tensor(value) else value


@dataclass(frozen=True)
class Program:
    frame: onnx.ModelProto  # with its inputs, outputs and opset, and nothing else
    nodes: Sequence[Node]
    stored: Mapping[str, Value]

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "Program":
        graph = helper.make_graph([], model.graph.name, model.graph.input, model.graph.output)
        frame = helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)
        nodes = [Node(copy.deepcopy(each)) for each in model.graph.node]
        settings = {name for node in nodes for name in node.inputs[SETTINGS_FROM.get(node.kind, len(node.inputs)) :]}
        data = {name for node in nodes for name in node.inputs[: SETTINGS_FROM.get(node.kind)]}
        arrays = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
        return cls(
            frame, nodes, {name: each if name in settings - data else as_value(each) for name, each in arrays.items()}
        )

    def as_onnx(self) -> onnx.ModelProto:
        model = copy.deepcopy(self.frame)
        model.graph.node.extend(node.proto for node in self.nodes)
        read = (name for name in self.stored if name in self.readers or name in self.outputs)
        model.graph.initializer.extend(numpy_helper.from_array(as_array(self.stored[name]), name) for name in read)
        return model

    @cached_property
    def inputs(self) -> list[str]:
        return [each.name for each in self.frame.graph.input]

    @cached_property
    def outputs(self) -> list[str]:
        return [each.name for each in self.frame.graph.output]

    @cached_property
    def makers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs}

    @cached_property
    def readers(self) -> Mapping[str, list[Node]]:
        found = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                found[name].append(node)
        return dict(found)

    def apply(self, node: Node, given: list[Value]) -> Sequence[Value]:
        """What PyTorch has no form for runs in ONNX Runtime, and passes no gradient."""
        if (made := in_torch(node, given)) is not None:
            return made
        arrays = {name: as_array(each) for name, each in zip(node.inputs, given, strict=True) if name}
        if not node.alone:
            types = [_typed(name, each) for name, each in arrays.items()]
            outputs = [onnx.ValueInfoProto(name=name) for name in node.outputs if name]
            graph = helper.make_graph([node.proto], "node", types, outputs)
            model = helper.make_model(graph, ir_version=self.frame.ir_version, opset_imports=self.frame.opset_import)
            node.alone.append(onnx_session(model.SerializeToString(), 1))
        found = iter(map(as_value, node.alone[0].run(None, arrays)))
        device = next((each.device for each in (*given, *self.stored.values()) if torch.is_tensor(each)), "cpu")
        values = [next(found) if name else None for name in node.outputs]
        return [each.to(device) if torch.is_tensor(each) else each for each in values]

    def advance(self, node: Node, values: dict[str, Value], step: Step) -> None:
        """In place: add the node's outputs, and drop the values that nothing reads after it."""
        given = [values[name] if name in values else self.stored.get(name) for name in node.inputs]
        values.update(zip(node.outputs, step(node, given), strict=False))
        for name in node.inputs:
            if self.readers[name][-1] is node and name not in self.outputs:
                values.pop(name, None)

    def start(self, inputs: Sequence[torch.Tensor]) -> dict[str, Value]:
        """Feature maps go channels last, in which depthwise layers are several times as fast."""
        fast = (each.contiguous(memory_format=torch.channels_last) if each.ndim == 4 else each for each in inputs)
        values = (each if each.dtype == torch.float32 else as_array(each) for each in fast)
        return dict(zip(self.inputs, values, strict=True))

    def __call__(self, inputs: Sequence[torch.Tensor], step: Step | None = None) -> list[torch.Tensor]:
        values = self.start(inputs)
        for node in self.nodes:
            self.advance(node, values, step or self.apply)
        return [torch.as_tensor(values[name] if name in values else self.stored[name]) for name in self.outputs]

    def shapes(self, inputs: Sequence[torch.Tensor]) -> dict[str, torch.Size]:
        """Of the float tensors that it computes."""
        found = {}

        def step(node: Node, given: list[Value]) -> Sequence[Value]:
            made = self.apply(node, given)
            found.update(
                {name: each.shape for name, each in zip(node.outputs, made, strict=False) if torch.is_tensor(each)}
            )
            return made

        self(inputs, step)
        return found

    def to(self, device: torch.device) -> "Program":
        return replace(
            self,
            stored={name: each.to(device) if torch.is_tensor(each) else each for name, each in self.stored.items()},
        )


def in_torch(node: Node, given: list[Value]) -> Sequence[Value] | None:
    if node.kind == "Shape":
        return [np.array(given[0].shape[node.settings.get("start", 0) : node.settings.get("end")], np.int64)]
    if node.kind not in OPERATIONS or node.proto.domain or not any(map(torch.is_tensor, given)):
        return None
    made = OPERATIONS[node.kind](*given, **node.settings)
    made = made if isinstance(made, tuple) else (made,)
    return made if made[0] is not NotImplemented and len(made) >= sum(map(bool, node.outputs)) else None


def _typed(name: str, array: Any) -> onnx.ValueInfoProto:
    if isinstance(array, list):
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(array[0].dtype), None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
