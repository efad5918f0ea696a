"""Probes: pools with chosen inputs, their files, and the outputs that a device gave."""
