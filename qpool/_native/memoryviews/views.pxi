# An array as a flat typed memoryview, in a form that a task on another thread can be handed.

cdef extern from *:
    """
    #define qpool_borrow(view, items, size) (view.data = (char *)items, view.shape[0] = size)
    """
    # Points a memoryview at items that it does not own. The buffer protocol would cost more than
    # a small layer does.
    void borrow "qpool_borrow"(...)

# The dtypes that the processor compares by itself.
ctypedef fused native_t:
    uint8_t
    int8_t
    int16_t
    int32_t
    float
    double


@cython.final
@cython.internal
@cython.freelist(8)
cdef class View:
    """Only the memoryview of the array's dtype is set."""

    cdef int type_number
    cdef const uint8_t[::1] uint8
    cdef const int8_t[::1] int8
    cdef const uint16_t[::1] uint16  # also the bits of float16
    cdef const int16_t[::1] int16
    cdef const int32_t[::1] int32
    cdef const float[::1] float32
    cdef const double[::1] float64


cdef int type_number_of(cnp.dtype dtype):
    """On Windows both `int` and `long` have 32 bits, and NPY_INT32 names only one of them."""
    return cnp.NPY_INT32 if dtype.kind == b"i" and dtype.itemsize == 4 else dtype.type_num


cdef inline View view_of(cnp.ndarray array, cnp.dtype dtype):
    """The memory of a C-contiguous array, read as items of `dtype`."""
    return view_at(cnp.PyArray_DATA(array), cnp.PyArray_SIZE(array), dtype)


cdef View view_at(void *data, Py_ssize_t size, cnp.dtype dtype):
    """The caller keeps the memory alive."""
    cdef View view = View.__new__(View)
    view.type_number = type_number_of(dtype)
    if view.type_number == cnp.NPY_UINT8:
        borrow(view.uint8, data, size)
    elif view.type_number == cnp.NPY_INT8:
        borrow(view.int8, data, size)
    elif view.type_number == cnp.NPY_UINT16 or view.type_number == cnp.NPY_FLOAT16:
        borrow(view.uint16, data, size)
    elif view.type_number == cnp.NPY_INT16:
        borrow(view.int16, data, size)
    elif view.type_number == cnp.NPY_INT32:
        borrow(view.int32, data, size)
    elif view.type_number == cnp.NPY_FLOAT32:
        borrow(view.float32, data, size)
    else:
        borrow(view.float64, data, size)
    return view
