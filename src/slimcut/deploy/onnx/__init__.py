"""Write ONNX files at each precision, and run and time them in ONNX Runtime."""
