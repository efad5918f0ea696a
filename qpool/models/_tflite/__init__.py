"""The reader of TFLite files. `nodes.read_tflite` is its entry."""
