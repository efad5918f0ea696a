# An array as a flat typed memoryview, in a form that a task on another thread can be handed.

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


cdef View view_of(cnp.ndarray array, cnp.dtype dtype):
    """The memory of a C-contiguous array, read as items of `dtype`."""
    cdef View view = View.__new__(View)
    view.type_number = type_number_of(dtype)
    cdef int stored = cnp.NPY_UINT16 if view.type_number == cnp.NPY_FLOAT16 else view.type_number
    cdef cnp.npy_intp size = cnp.PyArray_SIZE(array)
    items = cnp.PyArray_SimpleNewFromData(1, &size, stored, cnp.PyArray_DATA(array))
    cnp.set_array_base(items, array)
    if stored == cnp.NPY_UINT8:
        view.uint8 = items
    elif stored == cnp.NPY_INT8:
        view.int8 = items
    elif stored == cnp.NPY_UINT16:
        view.uint16 = items
    elif stored == cnp.NPY_INT16:
        view.int16 = items
    elif stored == cnp.NPY_INT32:
        view.int32 = items
    elif stored == cnp.NPY_FLOAT32:
        view.float32 = items
    else:
        view.float64 = items
    return view
