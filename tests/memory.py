"""Measures what a call allocates."""

import tracemalloc


def with_peak_memory(call):
    """The call's result, and the most bytes that it held at once, the result among them."""
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
