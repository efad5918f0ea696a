"""Arrays beside unreadable pages, so that a stray access kills the test."""

import ctypes
import math
import mmap

import numpy as np

NO_ACCESS = 0  # PROT_NONE, which the mmap module lacks


def beside_a_hole(array, at_end):
    """A copy of the array that ends, or else starts, right at an unreadable page."""
    pages = math.ceil(array.nbytes / mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), NO_ACCESS) == 0
    start = (pages + 1) * mmap.PAGESIZE - array.nbytes if at_end else mmap.PAGESIZE
    guarded = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    guarded[...] = array
    return guarded
