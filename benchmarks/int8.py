"""Other quantisers on a pretrained model, with every layer in int8: ONNX Runtime's own, and NNCF in OpenVINO.

python -m benchmarks.int8 MODEL DATA [SEED]
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import torch

import slimcut
from slimcut.card import card_of, example_for
from slimcut.data.batches import Mixed, read_splits
from slimcut.deploy.measure import timings
from slimcut.deploy.onnx.runtime import OnnxModel
from slimcut.deploy.runtimes.runners import OPENERS, import_openvino
from slimcut.loading import ModelOptions
from slimcut.pruning.calibration import take
from slimcut.tasks.evaluation import evaluate
from slimcut.workflow.config import DataOptions
from slimcut.workflow.inputs.matching import open_with_data

IMAGES = 300  # NNCF's default


def by_onnx_runtime(path, images, method):
    from onnxruntime import quantization as q

    class Reader(q.CalibrationDataReader):
        rest = iter(images)

        def get_next(self):
            return next(({"input": each} for each in self.rest), None)

    q.quant_pre_process(path, ready := path.with_name("ready.onnx"), skip_symbolic_shape=True)
    how = {"per_channel": True, "reduce_range": True, "activation_type": q.QuantType.QUInt8}
    q.quantize_static(
        ready, out := path.with_name("ort.onnx"), Reader(), calibrate_method=q.CalibrationMethod[method], **how
    )
    return OnnxModel(out), out.stat().st_size


def by_nncf(path, images, fast):
    os.environ["NNCF_CI"] = "1"  # turns its telemetry off
    openvino = import_openvino()
    import nncf

    model = openvino.convert_model(path, input=list(images[0].shape))
    if fast is not None:
        model = nncf.quantize(model, nncf.Dataset(images), fast_bias_correction=fast)
    openvino.save_model(model, path.with_suffix(".xml"), compress_to_fp16=False)
    files = {suffix: path.with_suffix(suffix).read_bytes() for suffix in (".xml", ".bin")}
    bind = OPENERS["openvino"](files, torch.get_num_threads(), "int8")
    return lambda batch: torch.cat([torch.tensor(bind([each[None].numpy()])()[0]) for each in batch]), sum(
        map(len, files.values())
    )


def main(name, data, seed=0):
    matched = open_with_data(ModelOptions(name, pretrained=True), DataOptions(data))
    training, reported = read_splits([matched.dataset.train, matched.dataset.reported[1]], card_of(matched.model))
    images = [each[None].numpy() for batch, _ in take(Mixed(training, int(seed)), IMAGES) for each in batch][:IMAGES]
    example = example_for(reported.card, 1)
    with tempfile.TemporaryDirectory() as folder:
        slimcut.export_onnx(matched.model, example, path := Path(folder, "model.onnx"))
        ways = {
            "fp32 in ONNX Runtime": lambda: (OnnxModel(path), path.stat().st_size),
            "ONNX Runtime, extremes": lambda: by_onnx_runtime(path, images, "MinMax"),
            "ONNX Runtime, percentiles": lambda: by_onnx_runtime(path, images[:100], "Percentile"),  # it holds them all
            "fp32 in OpenVINO": lambda: by_nncf(path, images, None),
            "NNCF": lambda: by_nncf(path, images, True),
            "NNCF, full bias correction": lambda: by_nncf(path, images, False),
        }
        rows = []
        for way, make in ways.items():
            start, (run, size) = time.monotonic(), make()
            rows.append((way, run, size, time.monotonic() - start, evaluate(matched.task, run, reported).score))
    times = timings([lambda run=row[1]: run(example) for row in rows], 30)
    for (way, _, size, seconds, score), timing in zip(rows, times, strict=True):
        print(f"| {way} | {score:.2%} | {size / 1e6:.2f} MB | {timing.median:.2f} ms | {seconds:.0f} s |")


if __name__ == "__main__":
    main(*sys.argv[1:])
