"""Runs a model on its home runtime, whole or in stages that end at its pools."""
