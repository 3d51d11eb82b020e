"""The saved-model format, ONNX export at each precision, and measurement."""

import os

# ONNX Runtime's builds report their use to its maker. Only this variable, read as it loads, stops all of that.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
