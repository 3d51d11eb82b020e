"""The saved-model format, ONNX export at each precision, and measurement."""
