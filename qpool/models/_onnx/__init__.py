"""ONNX files: decoding, running, editing and writing them."""
