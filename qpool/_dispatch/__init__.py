"""Layer 3: chooses a kernel for a plan, and hands the plan to it."""
