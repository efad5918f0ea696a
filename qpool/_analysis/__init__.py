"""Deployments, and their proofs and measurements: `equivalent`, `compare`, `explain`."""
