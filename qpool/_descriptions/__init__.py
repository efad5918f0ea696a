"""Layer 1: plain data that describes tensors, layers, verdicts and plans."""
