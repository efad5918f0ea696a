"""Arrays beside unreadable pages, so that a stray access kills the test."""

import ctypes
import math
import mmap
import sys

import numpy as np

PROT_NONE, PAGE_NOACCESS = 0, 1  # the mmap module lacks both


def forbid_page(address):
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        previous = ctypes.c_uint32()
        assert ctypes.windll.kernel32.VirtualProtect(*page, PAGE_NOACCESS, ctypes.byref(previous))
    else:
        assert ctypes.CDLL(None).mprotect(*page, PROT_NONE) == 0


def beside_a_hole(array, at_end):
    """A copy of the array that ends, or else starts, right at an unreadable page."""
    pages = math.ceil(array.nbytes / mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        forbid_page(memory.ctypes.data + page * mmap.PAGESIZE)
    start = (pages + 1) * mmap.PAGESIZE - array.nbytes if at_end else mmap.PAGESIZE
    guarded = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    guarded[...] = array
    return guarded
