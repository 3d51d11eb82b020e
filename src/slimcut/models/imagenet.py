"""Recognise class folders named by WordNet id, such as n02085620 or n02085620-Chihuahua."""

import re
from collections.abc import Sequence


def imagenet_rows(classes: Sequence[str], outputs: int) -> list[int] | None:
    """Each class's row in an ImageNet classifier with this many outputs, if it knows them all."""
    ids = [match[0].lower() for name in classes if (match := re.match(r"[nN]\d{8}(?!\d)", name))]
    if len(set(ids)) < len(classes):
        return None
    from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset  # slow to import

    subset = infer_imagenet_subset({"num_classes": outputs})
    row_of = {name: row for row, name in enumerate(ImageNetInfo(subset).label_names() if subset else ())}
    return [row_of[each] for each in ids] if row_of.keys() >= set(ids) else None
