"""List the smallest member with BatchNorm of each timm family. It builds every timm model, so the list is kept:

python -m benchmarks.timm_families > benchmarks/timm_families.txt
"""

import timm
import torch

from slimcut.graph.state import gammas

if __name__ == "__main__":
    for family in timm.list_modules():
        sizes = {}
        for name in timm.list_models(module=family, exclude_filters="test_*"):  # timm's own toy models
            with torch.device("meta"):
                model = timm.create_model(name)
            if gammas(model):
                sizes[name] = sum(each.numel() for each in model.parameters())
        if sizes:
            print(f"timm:{min(sizes, key=sizes.get)}")
