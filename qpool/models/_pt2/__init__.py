"""Reads the programs that `torch.export` saves, and runs them."""
