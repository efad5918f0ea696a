"""Layer 4: checking, planning and running a layer."""
