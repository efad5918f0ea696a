"""Chooses a kernel for a plan, and passes the plan to it."""
