"""What a model is deployed as: its runtime, the precision of its files, and how it is timed."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from slimcut.deploy.int8.placement import Scheme
from slimcut.deploy.runtimes.table import RUNTIMES, TENSORRT, Runtime
from slimcut.errors import SlimcutError

WEIGHT_BYTES = {"fp32": None, "fp16": 2, "int8": 1}  # None leaves a weight in its own type


@dataclass(frozen=True)
class Target:
    precision: str = "fp32"
    symmetric: bool = False  # int8 in the form that TensorRT takes
    keep_float: Sequence[str] = ()  # names or globs of layers that stay fp32
    latency_batch: int = 1
    latency_threads: int | None = None  # None takes PyTorch's number
    runtime: str = "onnxruntime"
    profile: str | None = None  # the file of another device's latencies
    free_size: bool = False  # whether the ONNX file takes any height and width

    def __post_init__(self) -> None:
        object.__setattr__(self, "precision", str(self.precision).strip().lower())
        object.__setattr__(self, "runtime", self.runtime.strip().lower())
        names = (self.keep_float,) if isinstance(self.keep_float, str) else tuple(self.keep_float)
        object.__setattr__(self, "keep_float", names)
        if self.precision not in WEIGHT_BYTES:
            raise SlimcutError(f"The precision is one of {', '.join(WEIGHT_BYTES)}, not {self.precision!r}.")
        if self.runtime not in RUNTIMES:
            raise SlimcutError(f"The runtime is one of {', '.join(RUNTIMES)}, not {self.runtime!r}.")
        if self.engine.convert and (self.symmetric or self.free_size):
            raise SlimcutError(f"--symmetric and --free-size are forms of the ONNX file, not of {self.engine.title}'s.")
        if self.engine.convert and self.keep_float and self.precision == "fp16":
            raise SlimcutError(f"{self.engine.title} lowers every layer to fp16, so --keep-float cannot apply.")
        if self.symmetric and self.precision != "int8":
            raise SlimcutError("The symmetric form is one of int8. Give --precision int8 with it.")
        if not 1 <= self.latency_batch <= 1024 or not (
            self.latency_threads is None or 1 <= self.latency_threads <= 1024
        ):
            raise SlimcutError("The batch and the number of threads to time on are whole numbers from 1 to 1024.")

    @property
    def threads(self) -> int:
        return self.latency_threads or torch.get_num_threads()

    @property
    def engine(self) -> Runtime:
        return RUNTIMES[self.runtime]

    @property
    def scheme(self) -> Scheme:
        return TENSORRT if self.symmetric else self.engine.scheme

    @property
    def converts(self) -> bool:
        return self.precision != "fp32" or bool(self.engine.convert)
