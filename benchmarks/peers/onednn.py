"""oneDNN through its C API. QPOOL_BENCH_DNNL names an OpenMP build's shared library (glibc)."""

from __future__ import annotations

import ctypes
import os
from functools import cache, partial

from peers.case import Case, Peer, after

# The values of the enumerations and macros in oneDNN's C headers.
_DNNL_TYPES = {"float32": 3, "int32": 4, "int8": 5, "uint8": 6}
_DNNL_ALGORITHMS = {"max": 0x1FF, "avg": 0x3FF}
_DNNL_CPU = 1
_DNNL_IN_ORDER = 1
_DNNL_NHWC = 22
_DNNL_LINEAR = 38
_DNNL_INFERENCE = 96
_DNNL_SRC, _DNNL_DST = 1, 17
_DNNL_MAX_NDIMS = 12


class _DnnlArg(ctypes.Structure):
    _fields_ = (("arg", ctypes.c_int), ("memory", ctypes.c_void_p))


@cache
def _dnnl() -> ctypes.CDLL:
    """Load oneDNN in its own link namespace: it may need a newer libstdc++ than NumPy's."""
    path, libc, new_namespace = os.environ["QPOOL_BENCH_DNNL"], ctypes.CDLL(None), ctypes.c_long(-1)
    dlmopen, dlerror = libc.dlmopen, libc.dlerror
    dlmopen.restype, dlerror.restype = ctypes.c_void_p, ctypes.c_char_p
    handle = dlmopen(new_namespace, os.fsencode(path), os.RTLD_NOW)
    if not handle:
        raise OSError(os.fsdecode(dlerror()))
    return ctypes.PyDLL(path, handle=handle)  # PyDLL: no GIL round trip per call


def _dnnl_new(what: str, *args: object) -> ctypes.c_void_p:
    """Call one of oneDNN's constructors, and return the handle that it makes."""
    handle = ctypes.c_void_p()
    if status := getattr(_dnnl(), f"dnnl_{what}")(ctypes.byref(handle), *args):
        raise RuntimeError(f"dnnl_{what} returned {status}")
    return handle


def _dims(*values: int) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * _DNNL_MAX_NDIMS)(*values)


def onednn(case: Case) -> Peer:
    """The pooling primitive itself; requantization is a fused linear post-op."""
    lib, layer = _dnnl(), case.layer
    lib.omp_set_num_threads(case.threads)
    engine = _dnnl_new("engine_create", _DNNL_CPU, ctypes.c_size_t(0))
    stream = _dnnl_new("stream_create", engine, _DNNL_IN_ORDER)
    descs, memories = [], []
    for array in (case.x, case.out):
        n, h, w, c = array.shape
        element = _DNNL_TYPES[array.dtype.name]
        desc = _dnnl_new("memory_desc_create_with_tag", 4, _dims(n, c, h, w), element, _DNNL_NHWC)
        descs.append(desc)
        memories.append(
            _dnnl_new("memory_create", desc, engine, ctypes.c_void_p(array.ctypes.data))
        )
    attr = _dnnl_new("primitive_attr_create")
    if case.requantizes and (q := case.quant):
        ratio = q.in_scale / q.out_scale
        alpha, beta = ctypes.c_float(ratio), ctypes.c_float(q.out_zero - q.in_zero * ratio)
        post_ops = _dnnl_new("post_ops_create")
        lib.dnnl_post_ops_append_eltwise(post_ops, _DNNL_LINEAR, alpha, beta)
        lib.dnnl_primitive_attr_set_post_ops(attr, post_ops)
    no_dilation = (0, 0)
    geometry = (layer.stride, layer.kernel, no_dilation, layer.pads[:2], layer.pads[2:])
    desc = _dnnl_new(
        "pooling_forward_primitive_desc_create",
        *(engine, _DNNL_INFERENCE, _DNNL_ALGORITHMS[layer.op], *descs),
        *(_dims(*pair) for pair in geometry),
        attr,
    )
    args = (_DnnlArg * 2)(*map(_DnnlArg, (_DNNL_SRC, _DNNL_DST), memories))
    run = partial(lib.dnnl_primitive_execute, _dnnl_new("primitive_create", desc), stream, 2, args)
    return Peer(run, after(run, lambda: case.out), keep=case)
