"""The C++ vector loops and thread pool, their binding, and the small compiled modules."""
