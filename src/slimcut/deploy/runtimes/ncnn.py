"""Write ncnn's files with pnnx."""

import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import helper

from slimcut.deploy.onnx.file import Inputs
from slimcut.deploy.onnx.program import Node, Program
from slimcut.deploy.runtimes import runners
from slimcut.deploy.runtimes.ncnn_int8 import in_8_bits
from slimcut.deploy.runtimes.source import Source, for_inputs
from slimcut.errors import ExportError

_SUFFIXES = ".ncnn.param", ".ncnn.bin"
# ncnn trusts its files, and crashes on a layer that pnnx has given the wrong axes. So they first run apart.
_TRIAL = """
import runpy, sys, pathlib, numpy
files = {each: pathlib.Path("model" + each).read_bytes() for each in (".ncnn.param", ".ncnn.bin")}
inputs = [numpy.zeros(list(map(int, each.split(","))), "float32") for each in sys.argv[2:]]
runpy.run_path(sys.argv[1])["OPENERS"]["ncnn"](files, 1, "fp32")(inputs)()
"""


def convert(source: Source) -> dict[str, bytes]:
    import ncnn

    graph = _with_split_sizes(
        source.simulation.program if source.simulation else Program.of(source.graph), source.inputs
    )
    package = find_spec("pnnx")  # its function would go on to run Python that the program has written
    assert package and package.origin
    shapes = [",".join(map(str, each.shape)) for each in source.inputs]
    with TemporaryDirectory() as folder:
        Path(folder, "model.onnx").write_bytes(for_inputs(graph, source.inputs).SerializeToString())
        settings = f"inputshape={','.join(f'[{each}]' for each in shapes)}", f"fp16={int(source.precision == 'fp16')}"
        _run("pnnx", [str(Path(package.origin).with_name("pnnx")), "model.onnx", *settings], folder)
        layers, weights = (Path(folder, f"model{each}").read_bytes() for each in _SUFFIXES)
        kinds = dict.fromkeys(line.split()[0] for line in layers.decode().splitlines()[2:])
        if lacking := [kind for kind in kinds if ncnn.layer_to_index(kind) < 0]:
            raise ExportError(f"ncnn has no form for {', '.join(lacking)} in this model. Choose another --runtime.")
        _run("ncnn", [sys.executable, "-c", _TRIAL, str(runners.__file__), *shapes], folder)
    files = in_8_bits(layers, weights, source.simulation) if source.simulation else (layers, weights)
    return dict(zip(_SUFFIXES, files, strict=True))


def _with_split_sizes(program: Program, inputs: Inputs) -> onnx.ModelProto:
    """pnnx drops the settings of a split into equal parts."""
    shapes, stored, nodes = program.shapes(inputs), dict(program.stored), []
    for node in program.nodes:
        if node.kind == "Split" and len(node.inputs) == 1 and node.output in shapes:
            axis = node.settings.get("axis", 0)
            stored[f"{node.output}.sizes"] = np.array([shapes[each][axis] for each in node.outputs], np.int64)
            node = Node(helper.make_node("Split", [*node.inputs, f"{node.output}.sizes"], node.outputs, axis=axis))
        nodes.append(node)
    return replace(program, nodes=nodes, stored=stored).as_onnx()


def _run(name: str, command: list[str], folder: str) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        said = [*filter(None, done.stderr.splitlines()), f"status {done.returncode}"][-2:]
        raise RuntimeError(f"{name} stopped on it: {'; '.join(said)}")
