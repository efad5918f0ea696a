"""What the error bounds of float32 sums rest on."""

ROUNDOFF = 2.0**-24  # the relative error of one operation
EXACT_INTEGERS = 2**24  # float32 holds every integer up to this
# A bound holds while nothing overflows, and its higher-order terms fit in the margin.
SAFE_MAGNITUDE, SAFE_CELLS, MARGIN = 1e38, 2**20, 1.1
