"""Rebuild the demo's Fashion-MNIST sample from the files of Debian's dataset-fashion-mnist package.

python scripts/make_demo_sample.py /usr/share/datasets/fashion-mnist
"""

import gzip
import sys
from pathlib import Path

import numpy as np

CLASSES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
TARGET = Path(__file__).parent.parent / "src/slimcut/data/fashion_mnist/sample.npz"


def first_of_each_class(folder: Path, prefix: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    images, labels = (
        np.frombuffer(gzip.decompress((folder / f"{prefix}-{kind}-ubyte.gz").read_bytes()), np.uint8, offset=header)
        for kind, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    chosen = np.sort(np.concatenate([np.flatnonzero(labels == label)[:count] for label in range(len(CLASSES))]))
    return images.reshape(-1, 28, 28)[chosen], labels[chosen]


if __name__ == "__main__":
    train_images, train_labels = first_of_each_class(Path(sys.argv[1]), "train", 500)
    test_images, test_labels = first_of_each_class(Path(sys.argv[1]), "t10k", 200)
    np.savez_compressed(
        TARGET,
        classes=CLASSES,
        train_images=train_images,
        train_labels=train_labels,
        test_images=test_images,
        test_labels=test_labels,
    )
