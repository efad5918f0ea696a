"""Arrays over memory that a tensor owns. With ctypes, one costs more than a small layer."""

cimport numpy as cnp

cnp.import_array()

cdef enum:
    MAX_RANK = 5


cdef class ArrayMaker:
    """Makes C-contiguous arrays of one shape and dtype."""

    cdef int rank, type_number
    cdef cnp.npy_intp sizes[MAX_RANK]

    def __init__(self, tuple shape, cnp.dtype dtype):
        assert len(shape) <= MAX_RANK
        self.rank, self.type_number = len(shape), dtype.num
        for axis in range(self.rank):
            self.sizes[axis] = shape[axis]

    def at(self, size_t address, /):
        """The array at `address`. It must not outlive the memory's owner."""
        return cnp.PyArray_SimpleNewFromData(
            self.rank, self.sizes, self.type_number, <void *> address
        )
