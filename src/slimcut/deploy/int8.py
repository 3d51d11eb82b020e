"""Quantise an ONNX graph with ONNX Runtime: static, with a scale for each output channel, in QDQ form."""

from collections.abc import Collection

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.quant_utils import add_infer_metadata

from slimcut.deploy.onnx_file import quiet
from slimcut.deploy.ranges import Ranges

WEIGHTED = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
OPERATIONS = {*WEIGHTED, "Add"}
_FOLLOWERS = {"Relu", "Clip", "MaxPool"}  # quantised only where their input is


def convert(graph: onnx.ModelProto, ranges: Ranges, nodes: Collection[str], symmetric: bool) -> onnx.ModelProto:
    """A copy in which these nodes work in 8 bits.

    Weights are signed and use 7 of the bits. With all 8, products saturate on x86 CPUs that lack VNNI, and unsigned
    weights, which avoid that too, run no faster than float32 there.
    In the symmetric form every zero point is 0, only weighted layers' inputs are quantised, and biases stay float.
    """
    typed = onnx.shape_inference.infer_shapes(graph)
    add_infer_metadata(typed)
    followers = [] if symmetric else [node.name for node in graph.graph.node if node.op_type in _FOLLOWERS]
    ends = {name: tuple(np.array(end, np.float32) for end in both) for name, both in ranges.items()}
    options = {
        "ActivationSymmetric": symmetric,
        "QuantizeBias": not symmetric,
        "DedicatedQDQPair": symmetric,
        "MatMulConstBOnly": True,
        # Rounded class scores would tie.
        "OpTypesToExcludeOutputQuantization": sorted(WEIGHTED) if symmetric else ["Gemm"],
    }
    with quiet():
        quantiser = QDQQuantizer(
            typed,
            per_channel=True,
            reduce_range=True,
            weight_qType=QuantType.QInt8,
            activation_qType=QuantType.QInt8 if symmetric else QuantType.QUInt8,
            tensors_range=TensorsData(CalibrationMethod.MinMax, ends),
            nodes_to_quantize=[*nodes, *followers, ""],  # an empty list would mean all
            nodes_to_exclude=[],
            op_types_to_quantize=sorted(OPERATIONS | _FOLLOWERS),
            extra_options=options,
        )
        quantiser.quantize_model()
        quantiser.model.topological_sort()
    result: onnx.ModelProto = quantiser.model.model
    return result
