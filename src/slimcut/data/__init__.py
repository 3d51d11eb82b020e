"""Image data: class folders, CIFAR and the demo sample, held in memory or streamed, and augmented by the batch."""
