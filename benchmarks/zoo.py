"""Cut many architectures and print a Markdown table.

python -m benchmarks.zoo listed     35 torchvision and timm networks, beside Torch-Pruning
python -m benchmarks.zoo families   the smallest member of every timm family, also exported to ONNX
python -m benchmarks.zoo NAME...    any MODEL
"""

import statistics
import sys
from pathlib import Path

import torch

from benchmarks.judge import judge

TORCHVISION = """vgg11_bn resnet18 resnet50 resnext50_32x4d densenet121 mobilenet_v2 mobilenet_v3_small efficientnet_b0
regnet_y_400mf shufflenet_v2_x1_0 googlenet inception_v3 mnasnet0_5 lraspp_mobilenet_v3_large
deeplabv3_mobilenet_v3_large"""
TIMM = """ghostnet_100 res2net50_26w_4s resnest14d repvgg_a0 dla34 hrnet_w18_small mixnet_s cspdarknet53 rexnet_100
dpn68 skresnet18 ecaresnet26t mobileone_s0 mobilenetv4_conv_small xception41 ese_vovnet19b_dw selecsls42b
tf_efficientnet_lite0 mobilevit_xxs fasternet_t0"""
LISTED = [*(f"torchvision:{name}" for name in TORCHVISION.split()), *(f"timm:{name}" for name in TIMM.split())]
FAMILIES = Path(__file__).with_name("timm_families.txt").read_text().split()


def main(arguments: list[str]) -> None:
    names = LISTED if arguments == ["listed"] else FAMILIES if arguments == ["families"] else arguments
    print("| Model | Pixels | Prunable | Left | Seconds | slimcut | Torch-Pruning |\n|---|--:|--:|--:|--:|---|---|")
    verdicts = []
    for name in names:
        verdicts.append(each := judge(name, rival=names is LISTED, export=names is not LISTED))
        figures = [
            "" if value is None else format(value, spec)
            for value, spec in ((each.prunable, ".0%"), (each.left, ".1%"), (each.seconds, ".1f"))
        ]
        print(
            f"| {name} | {each.size} | {' | '.join(figures)} | {each.failure or 'passes'} | {each.rival or ''} |",
            flush=True,
        )
    rival = f" and Torch-Pruning runs {sum(each.rival == 'runs' for each in verdicts)}" * (names is LISTED)
    seconds = [each.seconds for each in verdicts if each.seconds]
    print(
        f"\nOf {len(verdicts)}, slimcut passes {sum(not each.failure for each in verdicts)}{rival}. It takes a "
        f"median of {statistics.median(seconds):.1f} s and at most {max(seconds):.1f} s "
        f"on {torch.get_num_threads()} threads."
    )


if __name__ == "__main__":
    main(sys.argv[1:])
