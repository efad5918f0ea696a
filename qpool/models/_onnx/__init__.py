"""The reader of ONNX files. `nodes.read_onnx` is its entry."""
