"""Writes the output scales that an audit proves into a copy of an ONNX model."""
