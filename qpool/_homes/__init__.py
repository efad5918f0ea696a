"""What the runtimes that read a model's own format make of each of its pooling nodes."""
