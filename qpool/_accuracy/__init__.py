"""Layer 5: how runtimes differ, on data and on all inputs."""
