"""Quantise an ONNX graph to 8 bits, and win its accuracy back. See docs/method.md."""
