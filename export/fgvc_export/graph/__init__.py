"""From a torch module to ONNX files in each precision."""
