"""The tables, and the commands behind each row. DATA's layout is in docs/benchmarks.md."""

from dataclasses import replace

from benchmarks.figures.layout import Column, Table
from benchmarks.figures.ledger import Run

SAMPLE, CIFAR, COCO = "{data}/imagenet-sample", "{data}/cifar10", "{data}/coco-sample/data.yaml"
RESNET56, YOLO = "cifar-resnet56 --weights {data}/resnet56.th", "{data}/yolov8n.pt"
CAMVID = "--data {data}/camvid --ignore 11 --image-size 180x240"
TIMM = {
    "ResNet-18": "timm:resnet18.tv_in1k",
    "MobileNetV2": "timm:mobilenetv2_100.ra_in1k",
    "MobileNetV3-small": "timm:mobilenetv3_small_100.lamb_in1k",
    "EfficientNet-B0": "timm:efficientnet_b0.ra_in1k",
    "DeiT-Tiny": "timm:deit_tiny_patch16_224.fb_in1k",
    "ConvNeXt-Atto": "timm:convnext_atto.d2_in1k",
}
RUNTIMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "ncnn": "ncnn", "litert": "LiteRT"}


def numbers(*parts):
    """A pattern for these parts in order, in each of which <name> stands for a number."""
    return ".*?".join(each.replace("<", "(?P<").replace(">", r">[-+]?[\d.]+)") for each in parts)


def run(arguments):
    return Run(f"slimcut run {arguments} --out {{out}}")


def pretrained(model, options):
    return run(f"{TIMM[model]} --pretrained --data {SAMPLE} {options}")


def resnet56(options):
    return run(f"{RESNET56} --data {CIFAR} --max-macs 47% {options}")


def rival(arguments):
    return Run(f"benchmarks.rival {arguments} --seed {{seed}}", numbers(r": <score>%\s*$"))


def with_rival(model, metric, percent, options=""):
    ours = pretrained(model, f"--max-{metric} {percent}% --time 0{options}")
    return ours, rival(f"{TIMM[model]} {SAMPLE} {metric} {percent / 100}")


def yolo(options):
    return run(f"{YOLO} --data {COCO} --image-size 320 {options}")


def photos(model, source, classes):
    options = "--pretrained --max-size 1MB --precision int8 --image-size 128 --time 4m"
    return Run(f"benchmarks.own_photos {{data}}/{source} {classes} {{out}} {TIMM[model]} {options}")


def vgg(time, options=""):
    return run(f"vgg11-slim --data {CIFAR} --max-size 3MB --time {time}{options}")


def control(time, like=None):
    command = f"benchmarks.narrow_control {CIFAR} {{out}} {time}"
    return Run(command + " --macs {after}/result.json" * bool(like), after=like, repeated=bool(like))


VGG = replace(vgg("10m"), repeated=True)
SCORE, UNCUT = Column("Score", "score", spread=True), Column("Uncut", "before")
LATENCY, MACS = Column("Latency", "latency_ms_share", "{:.0f}%"), Column("MACs", "macs_share", "{:.0f}%")
MINUTES, MEMORY = Column("Minutes", "minutes"), Column("Peak GB", "gigabytes")
CUT = UNCUT, SCORE, Column("Torch-Pruning", "score", run=1, spread=True), MACS, LATENCY, MINUTES, MEMORY
SIZE = Column("MB", "megabytes", "{:.2f}"), Column("Million MACs", "million_macs")
SCRATCH = Column("Score", "score", "{:.2f}"), *SIZE, Column("Epochs", "epochs"), MINUTES

TABLES = (
    Table("hour", "From scratch", (*SCRATCH, MEMORY), {"`--max-size 3MB --time 60m`": (vgg("60m"),)}),
    Table(
        "vgg",
        "From scratch, 10 minutes",
        SCRATCH,
        {
            "slimcut": (VGG,),
            "Narrow from the start, with those MACs": (control("10m", VGG),),
            "slimcut, `--max-macs 12.6M` too": (vgg("10m", " --max-macs 12.6M"),),
            "Evenly narrow from the start": (control("10m"),),
            "Torch-Pruning": (
                Run(
                    f"benchmarks.rival_training vgg11-slim {CIFAR} 745000 10",
                    numbers(" <million_macs> million MACs", "epochs: <epochs>", "accuracy: <score>%"),
                ),
            ),
        },
    ),
    Table(
        "ways",
        "Model and budget",
        CUT,
        {
            "ResNet-18, 50% of MACs": with_rival("ResNet-18", "macs", 50),
            "ResNet-18, 52% of MACs, `--cut resolution`": (
                pretrained("ResNet-18", "--max-macs 52% --cut resolution --time 0"),
            ),
            "ResNet-18, 50% of parameters": with_rival("ResNet-18", "params", 50),
            "MobileNetV2, 60% of the latency": (pretrained("MobileNetV2", "--max-latency 60% --time 0"),),
            "The same, `--cut channels`": (pretrained("MobileNetV2", "--max-latency 60% --cut channels --time 0"),),
        },
    ),
    Table(
        "resnet56",
        "Options",
        CUT,
        {
            "`--time 0`": (resnet56("--time 0"), rival(f"{RESNET56} {CIFAR} macs 0.47")),
            "`--time 20m`": (resnet56("--time 20m"),),
            **{
                f"`--time 0 {options}`": (resnet56(f"--time 0 --cut channels {options}"),)
                for options in ("--criterion gamma", "--recovery bn")
            },
        },
    ),
    Table(
        "transformers",
        "70% of the MACs",
        CUT,
        {model: with_rival(model, "macs", 70, " --image-size 224") for model in ("DeiT-Tiny", "ConvNeXt-Atto")},
    ),
    Table(
        "yolo",
        "Options",
        CUT,
        {
            f"`{options}`": (yolo(options), *rivals)
            for options, *rivals in (
                ("--max-macs 70% --time 0", rival(f"{YOLO} {COCO} macs 0.7 --image-size 320")),
                ("--max-macs 70% --time 20m",),
                ("--max-macs 70% --cut channels,depth,resolution --time 0",),
                ("--precision int8 --time 0",),
            )
        },
    ),
    Table(
        "photos",
        "Model and images",
        (Column("Before", "before"), SCORE, SIZE[0], MINUTES),
        {
            "MobileNetV3-small, CIFAR-10": (photos("MobileNetV3-small", "cifar10", "0:10:2"),),
            "MobileNetV2, dogs": (photos("MobileNetV2", "imagenet100-dogs", "7:100:20"),),
        },
    ),
    Table(
        "segmentation",
        "From scratch",
        (SCORE, *SCRATCH[1:]),
        {
            "slimcut": (run(f"unet {CAMVID} --max-size 1MB --time 20m"),),
            "Narrow from the start": (
                Run(f"slimcut train unet:16,32,56,72 {CAMVID} --l1 0 --optimizer muon --time 20m --out {{out}}"),
            ),
        },
    ),
    Table(
        "int8",
        "Model and runtime",
        (Column("fp32", "before"), SCORE, Column("Size", "bytes_share", "{:.0f}%"), LATENCY, MINUTES, MEMORY),
        {
            f"{model}, {RUNTIMES[runtime]}": (pretrained(model, f"--precision int8 --time 0 --runtime {runtime}"),)
            for model, runtimes in (
                ("MobileNetV2", RUNTIMES),
                ("MobileNetV3-small", RUNTIMES),
                ("EfficientNet-B0", ["openvino"]),
            )
            for runtime in runtimes
        },
    ),
    Table(
        "quantisers",
        "Score by",
        tuple(
            Column(title, name, spread=True)
            for name, title in {
                "extremes": "ONNX Runtime's, by extremes",
                "percentiles": "By percentiles",
                "nncf": "NNCF in OpenVINO",
                "full": "With its full bias correction",
            }.items()
        ),
        {
            model: (
                Run(
                    f"benchmarks.int8 {TIMM[model]} {SAMPLE} {{seed}}",
                    numbers(r"extremes \| <extremes>", r"tiles \| <percentiles>", r"NNCF \| <nncf>", r"tion \| <full>"),
                ),
            )
            for model in ("MobileNetV2", "MobileNetV3-small")
        },
    ),
    Table(
        "latency",
        "Speed-up at 70% of the MACs",
        (
            Column("slimcut", "ours", "{:.2f}x"),
            Column("Torch-Pruning", "theirs", "{:.2f}x"),
            Column("With `round_to=8`", "rounded", "{:.2f}x"),
            Column("Its MACs then", "macs", "{:.0f}%"),
        ),
        {
            model: (
                Run(
                    f"benchmarks.latency {TIMM[model]} {SAMPLE} 0.7",
                    numbers("slimcut:", " <ours>x", " <theirs>x", ": <macs>%", " <rounded>x"),
                ),
            )
            for model in ("ResNet-18", "MobileNetV2")
        },
    ),
    Table(
        "profiles",
        "Model, runtime and share",
        (
            Column("Predicted ms", "predicted", "{:.2f}"),
            Column("Measured", "measured", "{:.2f}"),
            Column("Error", "error", "{:+.1f}%", spread=True),
            SCORE,
            Column("The MAC-budget cut", "theirs", spread=True),
        ),
        {
            f"{model}, {RUNTIMES[runtime]}, {share:.0%}": (
                Run(
                    f"benchmarks.profiles {TIMM[model]} {SAMPLE} {runtime} {share}",
                    numbers(
                        r"predicted <predicted> ms, measured <measured> ms \(<error>%",
                        "MACs, <score>%",
                        "MACs, <theirs>%",
                    ),
                ),
            )
            for model, runtime, share in (
                ("MobileNetV2", "openvino", 0.7),
                ("MobileNetV3-small", "ncnn", 0.8),
                ("ResNet-18", "litert", 0.7),
            )
        },
    ),
    Table(
        "speed",
        "Network",
        (
            Column("Plain loop, images a second", "plain", "{:.0f}"),
            Column("slimcut, SGD", "sgd", "{:.2f}x", spread=True),
            Column("slimcut, Muon", "muon", "{:.2f}x", spread=True),
        ),
        {
            f"`{model}`": (
                Run(f"benchmarks.throughput {CIFAR} {model}", numbers("plain: <plain>", "sgd:", " <sgd>x", " <muon>x")),
            )
            for model in ("vgg11-slim", "cifar-resnet56")
        },
    ),
    Table(
        "zoo",
        "Networks",
        (
            Column("slimcut passes", "passes", "{:.0f}"),
            Column("Median seconds", "median"),
            Column("Most", "most"),
            Column("Torch-Pruning runs", "rival", "{:.0f}"),
        ),
        {
            "35 from torchvision and timm": (
                Run(
                    "benchmarks.zoo listed",
                    numbers(
                        r"slimcut passes <passes> and Torch-Pruning runs <rival>\. ",
                        "of <median> s and at most <most> s",
                    ),
                ),
            )
        },
    ),
)
