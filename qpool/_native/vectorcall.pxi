# Lets Python call a layer without making a tuple of the arguments, which costs as much as a small
# layer. Cython has no syntax for that, and before Python 3.12 a subclass would not inherit it.

from cpython.object cimport PyObject, Py_TYPE, PyTypeObject


cdef extern from *:
    """
    static void qpool_use_vectorcall(PyObject *object, vectorcallfunc *field) {
        Py_TYPE(object)->tp_vectorcall_offset = (char *)field - (char *)object;
        Py_TYPE(object)->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
    }
    """
    ctypedef PyObject *(*vectorcallfunc)(PyObject *, PyObject **, size_t, PyObject *)
    Py_ssize_t PyVectorcall_NARGS(size_t count_and_flag)
    void use_vectorcall "qpool_use_vectorcall"(object, vectorcallfunc *field)


cdef object call_by_vector(Caller layer, PyObject **values, size_t count_and_flag, PyObject *names):
    cdef Py_ssize_t positional = PyVectorcall_NARGS(count_and_flag)
    cdef tuple keywords = () if names == NULL else <tuple> names
    # A subclass may have a `__call__` of its own, or be given one at any time.
    if Py_TYPE(layer).tp_call == (<PyTypeObject *> Caller).tp_call:
        if positional == 1 and not keywords:
            return layer.call(<object> values[0], None)
        if (positional == 2 and not keywords
                or positional == 1 and len(keywords) == 1 and <str> keywords[0] == "out"):
            return layer.call(<object> values[0], <object> values[1])
    given = [<object> values[i] for i in range(positional + len(keywords))]
    named = dict(zip(keywords, given[positional:]))
    return Py_TYPE(layer).tp_call(layer, tuple(given[:positional]), named)
