"""The largest layers that qpool takes. They keep every position and sum within 64 bits."""

MAX_ELEMENTS = 2**48  # of the input, and of the output
MAX_WINDOW_OPTION = 2**31 - 1  # a kernel size, stride or dilation
MAX_PADDING = 2**20  # on one side
MAX_OUTPUT_SIZE = 2**20  # along one axis of an adaptive pool, whose windows are listed one by one
MAX_WINDOW_CELLS = 2**40  # the product of the kernel's sizes
MAX_WIDE_WINDOW_CELLS = 2**31  # for sums of int32, and sums of squares of int16
MAX_THREADS = 256  # a request for more gets this many
