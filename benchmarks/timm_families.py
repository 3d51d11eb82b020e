"""List the smallest member of each timm family. It builds most timm models, so the list is kept:

python -m benchmarks.timm_families > benchmarks/timm_families.txt
"""

import timm
import torch

TOYS, LARGE = "test_*", "*large* *huge* *giant* *gigantic* *enormous* *xl* *so400m* *so150m* *7b* *101* *152* *200*"

if __name__ == "__main__":
    for family in timm.list_modules():
        sizes = {}
        likely = timm.list_models(module=family, exclude_filters=[TOYS, *LARGE.split()])
        for name in likely or timm.list_models(module=family, exclude_filters=TOYS):
            with torch.device("meta"):
                sizes[name] = sum(each.numel() for each in timm.create_model(name).parameters())
        if sizes:
            print(f"timm:{min(sizes, key=sizes.get)}")
