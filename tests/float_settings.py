"""Sets and reads a thread's floating-point environment through glibc, as another library would."""

import ctypes
import platform
import struct
from contextlib import contextmanager

import pytest

# In glibc's fenv_t: where the register with the settings lies, and its bit for each setting.
_REGISTERS = {
    "x86_64": (28, {"flush-to-zero": 1 << 15, "denormals-are-zero": 1 << 6}),
    "aarch64": (0, {"flush-to-zero": 1 << 24, "default-nan": 1 << 25}),
}
_ROUNDINGS = {
    "x86_64": {"downward": 0x400, "upward": 0x800, "toward-zero": 0xC00},
    "aarch64": {"downward": 0x800000, "upward": 0x400000, "toward-zero": 0xC00000},
}
_MACHINE = platform.machine()
_ALL_FLAGS = 0x3D if _MACHINE == "x86_64" else 0x1F
_ENVIRONMENT_BYTES = 32

if _MACHINE not in _REGISTERS or platform.libc_ver()[0] != "glibc":
    pytest.skip("these settings are made through glibc", allow_module_level=True)

_libm = ctypes.CDLL("libm.so.6")
_OFFSET, _BITS = _REGISTERS[_MACHINE]
SETTINGS = [*_ROUNDINGS[_MACHINE], *_BITS]


def _environment():
    environment = ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    _libm.fegetenv(environment)
    return environment


def state():
    """The rounding mode, the exception flags, and the whole register with the settings."""
    (register,) = struct.unpack_from("I", _environment(), _OFFSET)
    return _libm.fegetround(), _libm.fetestexcept(_ALL_FLAGS), register


def settings():
    rounding, _, register = state()
    return rounding, register & sum(_BITS.values())


def set_flags(are_raised):
    _libm.feclearexcept(_ALL_FLAGS)
    if are_raised:
        _libm.feraiseexcept(_ALL_FLAGS)


@contextmanager
def under(setting):
    before = _environment()
    try:
        if setting in _BITS:
            changed = _environment()
            (register,) = struct.unpack_from("I", changed, _OFFSET)
            struct.pack_into("I", changed, _OFFSET, register | _BITS[setting])
            _libm.fesetenv(changed)
        elif setting != "standard":
            _libm.fesetround(_ROUNDINGS[_MACHINE][setting])
        yield
    finally:
        _libm.fesetenv(before)
