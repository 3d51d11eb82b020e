"""The tables, and the commands behind each row. DATA's layout is in docs/benchmarks.md."""

from benchmarks.figures.layout import Column, Table
from benchmarks.figures.ledger import Run

SAMPLE, CIFAR, COCO = "{data}/imagenet-sample", "{data}/cifar10", "{data}/coco-sample/data.yaml"
RESNET56, YOLO = "cifar-resnet56 --weights {data}/resnet56.th", "{data}/yolov8n.pt"
CAMVID = "--data {data}/camvid --ignore 11 --image-size 180x240"
RESNET18, DEIT = "resnet18.tv_in1k", "deit_tiny_patch16_224.fb_in1k"
MOBILE = {
    "MobileNetV2": "mobilenetv2_100.ra_in1k",
    "MobileNetV3-small": "mobilenetv3_small_100.lamb_in1k",
    "EfficientNet-B0": "efficientnet_b0.ra_in1k",
}


def run(arguments):
    return Run(f"slimcut run {arguments} --out {{out}}")


def pretrained(name, options):
    return run(f"timm:{name} --pretrained --data {SAMPLE} {options}")


def rival(arguments):
    return Run(f"benchmarks.rival {arguments} --best-only", r": (?P<score>[\d.]+)%\s*$")


def timm_rival(name, metric, share):
    return rival(f"timm:{name} {SAMPLE} {metric} {share}")


def control(time, like=None):
    return Run(
        f"benchmarks.narrow_control {CIFAR} {{out}} {time}" + " --macs {after}/result.json" * bool(like), after=like
    )


def vgg(time, options=""):
    return run(f"vgg11-slim --data {CIFAR} --max-size 3MB --time {time} {options}")


SCORE, UNCUT = Column("Score", "score", spread=True), Column("Uncut", "before")
LATENCY, MACS = Column("Latency", "latency_ms_share", "{:.0f}%"), Column("MACs", "macs_share", "{:.0f}%")
COST = Column("Minutes", "minutes"), Column("Peak GB", "gigabytes")
CUT = UNCUT, SCORE, Column("Torch-Pruning", "score", run=1), MACS, LATENCY, *COST
SCRATCH = SCORE, Column("MB", "megabytes", "{:.2f}"), Column("Million MACs", "million_macs"), COST[0]

TABLES = (
    Table(
        "ways",
        "Model and budget",
        CUT,
        {
            "ResNet-18, 50% of MACs": (
                pretrained(RESNET18, "--max-macs 50% --time 0"),
                timm_rival(RESNET18, "macs", 0.5),
            ),
            "The same, by a smaller input alone": (pretrained(RESNET18, "--max-macs 52% --cut resolution --time 0"),),
            "ResNet-18, 50% of parameters": (
                pretrained(RESNET18, "--max-params 50% --time 0"),
                timm_rival(RESNET18, "params", 0.5),
            ),
            "The same, 15 minutes": (pretrained(RESNET18, "--max-params 50% --time 15m"),),
            "MobileNetV2, 60% of the latency": (pretrained(MOBILE["MobileNetV2"], "--max-latency 60% --time 0"),),
            "The same, by channels alone": (
                pretrained(MOBILE["MobileNetV2"], "--max-latency 60% --cut channels --time 0"),
            ),
            "ResNet-56, 47% of MACs": (
                run(f"{RESNET56} --data {CIFAR} --max-macs 47% --time 0"),
                rival(f"cifar-resnet56 {CIFAR} macs 0.47 --weights {{data}}/resnet56.th"),
            ),
            "The same, 60 minutes": (run(f"{RESNET56} --data {CIFAR} --max-macs 47% --time 60m"),),
        },
    ),
    Table(
        "transformers",
        "Model and MACs left",
        CUT,
        {
            f"{title}, {share}%": (
                pretrained(name, f"--image-size 224 --max-macs {share}% --time 0"),
                timm_rival(name, "macs", share / 100),
            )
            for title, name, share in (
                ("DeiT-Tiny", DEIT, 70),
                ("DeiT-Tiny", DEIT, 55),
                ("ConvNeXt-Atto", "convnext_atto.d2_in1k", 70),
            )
        },
    ),
    Table(
        "yolo",
        "Options",
        CUT,
        {
            f"`{options}`": (run(f"{YOLO} --data {COCO} --image-size 320 {options}"), *rivals)
            for options, *rivals in (
                ("--max-macs 70% --time 0", rival(f"{YOLO} {COCO} macs 0.7 --image-size 320")),
                ("--max-macs 70% --time 45m",),
                ("--max-macs 70% --cut channels,depth,resolution --time 0",),
                ("--classes person --max-macs 50% --time 20m",),
                ("--precision int8 --time 0",),
            )
        },
    ),
    Table(
        "int8",
        "Model and runtime",
        (Column("fp32", "before"), SCORE, Column("Size", "bytes_share", "{:.0f}%"), LATENCY, *COST),
        {
            f"{title}, {runtime}": (pretrained(name, f"--precision int8 --time 0 --runtime {runtime}"),)
            for title, name in MOBILE.items()
            for runtime in ("onnxruntime", "openvino", "ncnn", "litert")
        },
    ),
    Table(
        "segmentation",
        "From scratch",
        SCRATCH,
        {
            "slimcut": (run(f"unet {CAMVID} --max-size 1MB --time 20m"),),
            "Narrow from the start": (
                Run(f"slimcut train unet:16,32,56,72 {CAMVID} --l1 0 --optimizer muon --time 20m --out {{out}}"),
            ),
        },
    ),
    Table(
        "vgg",
        "From scratch",
        SCRATCH,
        {
            "slimcut, 60 minutes": (vgg("60m"),),
            "slimcut, 20 minutes": (vgg("20m"),),
            "Narrow from the start, with those MACs": (control("20m", vgg("20m")),),
            "Evenly narrow from the start": (control("20m"),),
            "slimcut, held to those MACs": (vgg("20m", "--max-macs 12.6M"),),
            "Torch-Pruning": (
                Run(f"benchmarks.rival_training vgg11-slim {CIFAR} 745000 20", r"accuracy: (?P<score>[\d.]+)%"),
            ),
        },
    ),
)
