"""Proves that two runtimes agree on a layer, or finds an input on which they differ."""
