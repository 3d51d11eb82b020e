"""Ultralytics' detectors: read from a .pt file, held as an ordinary module, and given back."""
