"""Images and their labels, from class folders, masks, tables or CIFAR, and the batches that are made of them."""
