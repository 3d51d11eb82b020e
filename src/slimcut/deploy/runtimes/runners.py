"""Open a model's files in each runtime. This needs NumPy and that runtime alone, since a copy of it goes to devices.

An opener takes the files' contents by suffix. What it returns takes inputs, with channels first, and gives a call that
runs them, so that a timing leaves their conversion out. Outside ONNX Runtime, the inputs are one sample.
"""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    Call = Callable[[], list[Any]]
    Bind = Callable[[Sequence[Any]], Call]


def vector_floats() -> int:
    """How many a register of this CPU holds."""
    core = getattr(np, "_core", None) or np.core  # NumPy 1 has only the second
    features = core._multiarray_umath.__cpu_features__
    return 16 if features.get("AVX512F") else 8 if features.get("AVX") else 4


def onnx_session(content: Path | bytes, threads: int) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    # A session that keeps spinning after a call would take the cores from the one timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def bound_session(session: Any) -> Bind:
    names = [each.name for each in session.get_inputs()]

    def bind(inputs: Sequence[Any]) -> Call:
        feed = {name: inputs[at] for at, name in enumerate(names)}
        return lambda: session.run(None, feed)

    return bind


def _onnxruntime(files: Mapping[str, bytes], threads: int, precision: str) -> Bind:
    return bound_session(onnx_session(files[".onnx"], threads))


def import_openvino() -> Any:
    """Its import reports to its maker, unless it takes itself to be in a CI job."""
    usual = os.environ.get("CI")
    os.environ["CI"] = "true"
    try:
        import openvino
    finally:
        os.environ.update(CI=usual) if usual is not None else os.environ.pop("CI")
    return openvino


def _openvino(files: Mapping[str, bytes], threads: int, precision: str) -> Bind:
    core = import_openvino().Core()
    # Left alone, it computes in bfloat16 or float16 on a CPU that has them.
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    request = core.compile_model(core.read_model(files[".xml"], files[".bin"]), "CPU", settings).create_infer_request()
    return lambda inputs: lambda: list(request.infer(list(inputs), share_inputs=True).to_tuple())


def _ncnn(files: Mapping[str, bytes], threads: int, precision: str) -> Bind:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_bf16_storage, net.opt.use_bf16_packed = threads, False, False
    net.opt.use_fp16_storage = net.opt.use_fp16_packed = net.opt.use_fp16_arithmetic = precision == "fp16"
    with tempfile.TemporaryDirectory() as folder:
        for suffix, load in ((".ncnn.param", net.load_param), (".ncnn.bin", net.load_model)):
            Path(folder, suffix).write_bytes(files[suffix])
            if load(str(Path(folder, suffix))):
                raise RuntimeError(f"its {suffix} file is refused")

    def bind(inputs: Sequence[Any]) -> Call:
        given = [ncnn.Mat(each[0]).clone() for each in inputs]
        names = [f"out{at}" for at in range(sum(name.startswith("out") for name in net.output_names()))]

        def call() -> list[Any]:
            with net.create_extractor() as extractor:
                for at, each in enumerate(given):
                    extractor.input(f"in{at}", each)
                found = [extractor.extract(name) for name in names]
                if any(failed for failed, _ in found):
                    raise RuntimeError("a layer failed")
                return [np.array(each) for _, each in found]

        return call

    return bind


def _litert(files: Mapping[str, bytes], threads: int, precision: str) -> Bind:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=files[".tflite"], num_threads=threads)
    interpreter.allocate_tensors()
    signature = interpreter.get_signature_runner()
    takes, gives = signature.get_input_details(), signature.get_output_details()
    del signature  # the interpreter refuses to run while it is held

    def packed(values: Any, detail: Mapping[str, Any]) -> Any:
        values, (step, zero) = values.transpose(0, 2, 3, 1) if values.ndim == 4 else values, detail["quantization"]
        return np.ascontiguousarray(
            np.clip(np.rint(values / step) + zero, -128, 127) if step else values, detail["dtype"]
        )

    def unpacked(detail: Mapping[str, Any]) -> Any:
        values, (step, zero) = interpreter.get_tensor(detail["index"]), detail["quantization"]
        return (values.astype(np.float32) - zero) * np.float32(step) if step else values

    def bind(inputs: Sequence[Any]) -> Call:
        given = [(takes[f"args_{at}"]["index"], packed(each, takes[f"args_{at}"])) for at, each in enumerate(inputs)]

        def call() -> list[Any]:
            for index, values in given:
                interpreter.set_tensor(index, values)
            interpreter.invoke()
            return [unpacked(gives[f"output_{at}"]) for at in range(len(gives))]

        return call

    return bind


OPENERS = {"onnxruntime": _onnxruntime, "openvino": _openvino, "ncnn": _ncnn, "litert": _litert}
