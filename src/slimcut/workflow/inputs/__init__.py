"""A command's model, task and images: opened once, matched, and checked."""
