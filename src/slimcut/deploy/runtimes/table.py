"""What each runtime brings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec

from slimcut.deploy.int8.placement import Scheme
from slimcut.deploy.runtimes import litert, ncnn, ncnn_int8, openvino
from slimcut.deploy.runtimes.source import Source
from slimcut.errors import SlimcutError


@dataclass(frozen=True)
class Runtime:
    name: str  # also that of its extra
    title: str
    suffixes: tuple[str, ...]  # the first is that of the file that users name
    scheme: Scheme  # its int8
    multiples: Mapping[int, int]  # the channels that it works on at once, by the floats in the CPU's registers
    libraries: tuple[str, ...] = ()  # the first runs its files, and the others write them
    convert: Callable[[Source], dict[str, bytes]] | None = None  # None if it runs the ONNX file

    @property
    def about(self) -> str:
        """The suffix of the file that holds the card."""
        return f".{self.name}.json"

    @property
    def package(self) -> str:
        """What pip installs to run its files."""
        return self.libraries[0].replace("_", "-") if self.libraries else self.name

    @property
    def written(self) -> tuple[str, ...]:
        return (*self.suffixes, self.about) if self.convert else self.suffixes

    def require(self, writing: bool = True) -> None:
        for library in (each for each in self.libraries[: None if writing else 1] if not find_spec(each)):
            raise SlimcutError(
                f'The package {library} is not installed. It comes with an extra: pip install "slimcut[{self.name}]".'
            )


TENSORRT = Scheme(shortcuts=True, symmetric=True, float_bias=True, dense_limit=127)
ONNX_RUNTIME = Runtime("onnxruntime", "ONNX Runtime", (".onnx",), Scheme(between=True), {16: 16, 8: 8, 4: 8})
_OTHERS = (
    Runtime(
        "openvino",
        "OpenVINO",
        (".xml", ".bin"),
        Scheme(shortcuts=True, float_bias=True),
        {16: 16, 8: 8, 4: 8},
        ("openvino",),
        openvino.convert,
    ),
    Runtime(
        "ncnn",
        "ncnn",
        (".ncnn.param", ".ncnn.bin"),
        Scheme(symmetric=True, float_bias=True, dense_limit=127, lacks=ncnn_int8.lacks),
        {16: 16, 8: 8, 4: 4},
        ("ncnn", "pnnx"),
        ncnn.convert,
    ),
    Runtime(
        "litert",
        "LiteRT",
        (".tflite",),
        Scheme(
            between=True, outputs=True, dense_limit=127, plain_gates=True, lacks=lambda layer, _: layer.axis is None
        ),
        {16: 16, 8: 16, 4: 8},
        ("ai_edge_litert", "litert_torch"),
        litert.convert,
    ),
)
RUNTIMES = {each.name: each for each in (ONNX_RUNTIME, *_OTHERS)}


def runtime_of(file: str) -> Runtime | None:
    """By a file's name."""
    return next((each for each in RUNTIMES.values() if file.lower().endswith(each.suffixes[0])), None)
