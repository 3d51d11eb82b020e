"""Write OpenVINO's IR, with its own reader of ONNX."""

import re
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from slimcut.deploy.runtimes.runners import import_openvino
from slimcut.deploy.runtimes.source import Source


def convert(source: Source) -> dict[str, bytes]:
    """Its converter and NNCF apply these passes too. Without them, the XML can be half as large as int8 weights."""
    openvino = import_openvino()
    passes = import_module("openvino._offline_transformations")
    model = openvino.Core().read_model(source.graph.SerializeToString())
    model.reshape({at: list(each.shape) for at, each in enumerate(source.inputs)})
    passes.apply_moc_transformations(model, cf=False)
    if source.simulation:
        passes.compress_quantize_weights_transformation(model)
    passes.apply_fused_names_cleanup(model)
    outer = {name for each in (*model.inputs, *model.outputs) for name in each.get_names()}
    for number, node in enumerate(model.get_ordered_ops()):
        node.set_friendly_name(f"_{number}")
        for each in node.outputs():
            each.get_tensor().set_names(each.get_names() & outer)
    with TemporaryDirectory() as folder:
        openvino.save_model(model, path := Path(folder, "model.xml"), compress_to_fp16=source.precision == "fp16")
        return {".xml": re.sub(rb">\s+<", b"><", path.read_bytes()), ".bin": path.with_suffix(".bin").read_bytes()}
