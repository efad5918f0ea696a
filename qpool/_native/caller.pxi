# PoolingLayer's call. It uses NumPy's C API: acquiring memoryviews costs more than a small layer.

cimport cython


cdef enum:
    MAX_RANK = 5
    CACHE_LINE = 64
    # Below this, alignment gains less than the second allocation costs.
    BYTES_WORTH_ALIGNING = 16384


cdef struct Shape:
    int rank, type_number
    cnp.npy_intp sizes[MAX_RANK]
    cnp.npy_intp entry_bytes  # of one batch entry


cdef void read_shape(Shape *shape, tuple sizes, cnp.dtype dtype) except *:
    shape.rank, shape.type_number, shape.entry_bytes = len(sizes), dtype.num, dtype.itemsize
    for axis in range(1, shape.rank):
        shape.sizes[axis] = sizes[axis]
        shape.entry_bytes *= sizes[axis]


cdef inline bint is_ready(object array, const Shape *shape, int flags) noexcept:
    """Whether a kernel can take `array` as it is, whatever its batch size."""
    if not cnp.PyArray_CheckExact(array):
        return False
    if (cnp.PyArray_NDIM(<cnp.ndarray> array) != shape.rank
            or cnp.PyArray_TYPE(<cnp.ndarray> array) != shape.type_number
            or not cnp.PyArray_CHKFLAGS(<cnp.ndarray> array, flags)
            or not cnp.PyArray_ISNOTSWAPPED(<cnp.ndarray> array)):
        return False
    cdef int axis
    for axis in range(1, shape.rank):
        if cnp.PyArray_DIM(<cnp.ndarray> array, axis) != shape.sizes[axis]:
            return False
    return True


cdef bint is_swapped(cnp.ndarray array, bint channels_last) noexcept:
    """Whether the array's memory is dense with its channels at the other end."""
    cdef int rank = cnp.PyArray_NDIM(array), place, axis
    cdef cnp.npy_intp stride = cnp.PyArray_ITEMSIZE(array)
    for place in range(rank - 1, -1, -1):  # in memory, from the innermost
        if place == 0:
            axis = 0
        elif channels_last:
            axis = rank - 1 if place == 1 else place - 1
        else:
            axis = 1 if place == rank - 1 else place + 1
        if cnp.PyArray_DIM(array, axis) > 1 and cnp.PyArray_STRIDE(array, axis) != stride:
            return False
        stride *= cnp.PyArray_DIM(array, axis)
    return True


cdef cnp.ndarray new_array(Shape shape, cnp.npy_intp batch):
    """An uninitialized array, which starts on a cache line if it is large."""
    cdef cnp.npy_intp size
    shape.sizes[0] = batch
    cdef double total_bytes = <double> batch * shape.entry_bytes
    # A size that would overflow below is left for NumPy to refuse.
    if total_bytes < BYTES_WORTH_ALIGNING or total_bytes >= 2.0 ** 62:
        return cnp.PyArray_EMPTY(shape.rank, shape.sizes, shape.type_number, 0)
    size = batch * shape.entry_bytes + CACHE_LINE
    cdef cnp.ndarray memory = cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, 0)
    cdef char *data = cnp.PyArray_BYTES(memory)
    data += (CACHE_LINE - (<size_t> data) % CACHE_LINE) % CACHE_LINE
    cdef cnp.ndarray array = cnp.PyArray_SimpleNewFromData(
        shape.rank, shape.sizes, shape.type_number, data
    )
    cnp.set_array_base(array, memory)
    return array


cdef class Caller:
    """Sends arrays that are ready straight to the kernel, and all else to `_call_with_checks`."""

    cdef Kernel kernel
    cdef Kernel swapped  # for an input whose memory is in the other layout
    cdef Shape source, target
    cdef int threads
    cdef bint is_direct, channels_last, has_planned_swapped
    cdef bint checks_results, watches
    cdef vectorcallfunc vectorcall

    def _bind(self, Kernel kernel, src, dst, int threads, bint is_direct):
        read_shape(&self.source, src.shape, src.dtype)
        read_shape(&self.target, dst.shape, dst.dtype)
        self.kernel, self.threads, self.is_direct = kernel, threads, is_direct
        self.channels_last = src.layout.endswith("C")
        self.vectorcall = <vectorcallfunc> call_by_vector
        use_vectorcall(self, &self.vectorcall)

    def _guard(self, bint watches):
        """Have `_check_results` see each output, unless a kernel that `watches` found it finite."""
        self.checks_results, self.watches = True, watches
        if watches and self.kernel is not None:
            self.kernel.watch()

    def _new_output(self, cnp.npy_intp batch):
        return new_array(self.target, batch)

    def _new_indices(self, cnp.npy_intp batch):
        cdef Shape shape = self.target
        shape.type_number = cnp.NPY_INT64
        shape.entry_bytes = cnp.PyArray_MultiplyList(&shape.sizes[1], shape.rank - 1)
        shape.entry_bytes *= sizeof(int64_t)
        return new_array(shape, batch)

    def _run(self, x, y, indices):
        self.run(self.kernel, x, y, indices)

    @cython.final
    cdef inline int run(self, Kernel kernel, cnp.ndarray x, cnp.ndarray y,
                        cnp.ndarray indices) except -1:
        cdef FloatState callers_floats = use_standard_floats()
        try:
            if not kernel.run(x, y, indices, self.threads) and self.checks_results:
                self._check_results(y)
            return 0
        finally:
            restore_floats(callers_floats)

    @cython.final
    cdef inline Kernel kernel_for(self, x):
        """The kernel that can read `x` where it lies, or None."""
        if not self.is_direct or not is_ready(x, &self.source, cnp.NPY_ARRAY_ALIGNED):
            return None
        if cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray> x):
            return self.kernel
        if not is_swapped(<cnp.ndarray> x, self.channels_last):
            return None
        if not self.has_planned_swapped:
            self.swapped = self._plan_swapped()
            if self.watches and self.swapped is not None:
                self.swapped.watch()
            self.has_planned_swapped = True
        return self.swapped

    def __call__(self, x, out=None):
        return self.call(x, out)

    @cython.final
    cdef inline object call(self, x, out):
        cdef Kernel kernel = self.kernel_for(x)
        if kernel is None:
            return self._call_with_checks(x, out)
        cdef cnp.npy_intp batch = cnp.PyArray_DIM(<cnp.ndarray> x, 0)
        if out is None:
            out = new_array(self.target, batch)
        elif not self.can_write_to(out, x, batch):
            return self._call_with_checks(x, out)
        if batch:
            self.run(kernel, <cnp.ndarray> x, <cnp.ndarray> out, None)
        return out

    cdef inline bint can_write_to(self, out, x, cnp.npy_intp batch) noexcept:
        """Whether `out` is ready, has the batch size of `x`, and shares no memory with it."""
        if not is_ready(out, &self.target, cnp.NPY_ARRAY_CARRAY):
            return False
        cdef size_t first = <size_t> cnp.PyArray_DATA(<cnp.ndarray> x)
        cdef size_t second = <size_t> cnp.PyArray_DATA(<cnp.ndarray> out)
        return cnp.PyArray_DIM(<cnp.ndarray> out, 0) == batch and (
            first + batch * self.source.entry_bytes <= second
            or second + batch * self.target.entry_bytes <= first
        )
