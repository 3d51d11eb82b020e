"""The saved-model format, ONNX export and measurement."""
