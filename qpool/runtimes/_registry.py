"""Finds a runtime by its name: built in, registered, installed as a plug-in, or in a file."""

from __future__ import annotations

import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from qpool._core.arguments import as_name
from qpool._core.errors import InputTypeError, InputValueError
from qpool._core.floats import in_standard_floats
from qpool._core.text import alternatives
from qpool.runtimes._devices import devices
from qpool.runtimes._runtime import Runtime

RuntimeChoice = str | Runtime | Iterable[str | Runtime]

_ENTRY_POINT_GROUP = "qpool.runtimes"
_GROUPS = ("all", "arm", "x86", "micro")
_TYPO = 0.75  # how like a name, by difflib's measure, a word must be to count as a slip of it

# Both are keyed by the name in lower case, since names are typed in any case.
_built_in: dict[str, Runtime] = {}  # those that have been used
_added: dict[str, Runtime] = {}
_plug_ins_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # the thread that held it is not in the child
    os.register_at_fork(after_in_child=lambda: globals().update(_plug_ins_lock=threading.RLock()))
_plug_ins_are_loaded = False
_built_in_names: Collection[str] = ()
_new_built_in: Callable[[str], Runtime]
_device_in: Callable[[Path, bytes], Runtime]


def start(
    built_in: Collection[str],
    new_built_in: Callable[[str], Runtime],
    load_device: Callable[[Path], Runtime],
) -> None:
    """Take the built-in runtimes and the reader of devices, whose own files import this package."""
    global _built_in_names, _new_built_in, _device_in
    _built_in_names, _new_built_in = built_in, in_standard_floats(new_built_in)
    # By the file's content, so that two mentions of it are one runtime, until it changes.
    _device_in = lru_cache(maxsize=16)(lambda path, _content: load_device(path))


def _built_in_named(name: str) -> Runtime:
    """The one instance, even if two threads ask for it first."""
    return _built_in.get(name) or _built_in.setdefault(name, _new_built_in(name))


def is_built_in(name: object) -> bool:
    """Whether `name` is the name of a built-in runtime, whose answers never change."""
    return isinstance(name, str) and name.lower() in _built_in_names


def is_group(name: object) -> bool:
    return isinstance(name, str) and name.lower() in _GROUPS


def is_device_file(name: str | os.PathLike[str]) -> bool:
    return os.fspath(name).lower().endswith(".json")


def names(group: str = "all") -> tuple[str, ...]:
    """List the names that `runtime=` takes: the built-in ones first, and then your own.

    Parameters
    ----------
    group : {"all", "arm", "x86", "micro"}, default "all"
        "arm" is for
        phones and boards with 64-bit Arm cores, and "micro" for microcontrollers and their NPUs.

    Examples
    --------
    >>> qpool.runtimes.names()[:3]
    ('exact', 'acl', 'acl-sve2')
    """
    group = as_name(group, _GROUPS, "group")
    every = _every_runtime().values()
    return tuple(each.name for each in every if group == "all" or group in each.device_groups)


def get(name: str | os.PathLike[str] | Runtime) -> Runtime:
    """Find the runtime of a name.

    Parameters
    ----------
    name : str, path or Runtime
        One of `names()` in any letter case, or the .json file of a `Device`. A `Runtime` is
        returned as it is.

    Examples
    --------
    >>> qpool.runtimes.get("acl").version
    'Arm Compute Library 53.2.0'
    """
    if isinstance(name, Runtime):
        return name
    if isinstance(name, type) and issubclass(name, Runtime):
        raise InputTypeError(f"pass an instance, {name.__name__}(), and not the class")
    if is_built_in(name):  # so no plug-in has to load
        return _built_in_named(str(name).lower())
    if isinstance(name, str | os.PathLike) and is_device_file(name):
        path = Path(name).expanduser()
        if not path.is_file():
            raise InputValueError(f"there is no device file {name}")
        import hashlib  # slow to import, and seldom needed

        with path.open("rb") as file:
            return _device_in(path, hashlib.file_digest(file, "sha256").digest())
    _load_plug_ins()
    if not isinstance(name, str):
        raise InputTypeError(f"runtime must be a name or a Runtime, not {name!r}")
    if (added := _added.get(name.lower())) is None:
        suggestion = _suggestion(name.lower(), _every_runtime())
        raise InputValueError(f"unknown runtime {name!r}. {suggestion}")
    return added


def _suggestion(name: str, known: dict[str, Runtime]) -> str:
    """What the user may have meant by a name that no runtime has."""
    import difflib

    if name in _GROUPS:
        return f"It is a group, and one runtime is needed: choose from {', '.join(names(name))}."
    if written_alike := difflib.get_close_matches(name, [*known, *_GROUPS], n=2, cutoff=_TYPO):
        return f"Did you mean {alternatives(map(repr, written_alike))}? qpool info lists them all."
    found = devices(name) if name.strip() else ()
    if meant := dict.fromkeys(each for device in found for each in device.runtimes):
        return (
            f"Did you mean {alternatives(map(repr, meant))}? qpool info DEVICE says how to choose."
        )
    nearest = difflib.get_close_matches(name, known, n=1)
    if found and (not nearest or name in found[0].description.lower().replace(",", "").split()):
        return f"Choose from {', '.join(known)}. {found[0].note}"
    guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"Choose from {', '.join(known)}.{guess}"


def select(chosen: RuntimeChoice) -> tuple[Runtime, ...]:
    """Turn names, groups and instances into runtimes, each once and in the order given.

    Parameters
    ----------
    chosen : str, Runtime, or an iterable of them
        A string is a runtime's name, or a group that `names` takes.

    Examples
    --------
    >>> qpool.runtimes.select(["tflite", "all"])[:3]
    (<Runtime 'tflite'>, <Runtime 'exact'>, <Runtime 'acl'>)
    """
    entries = chosen if isinstance(chosen, Iterable) and not isinstance(chosen, str) else [chosen]
    selected: dict[str, Runtime] = {}
    for entry in entries:
        members = names(str(entry)) if is_group(entry) else [entry]
        for runtime in map(get, members):
            if selected.setdefault(runtime.name, runtime) is not runtime:
                raise InputValueError(f"two runtimes are named {runtime.name!r}")
    return tuple(selected.values())


def register(runtime: Runtime | type[Runtime]) -> Runtime:
    """Make a runtime of your own known by its `name`, to every function and command.

    It takes the place of an earlier one of yours with that name, so a notebook's cell can be run
    again.

    Parameters
    ----------
    runtime : Runtime, or a subclass that takes no arguments
        Its name must not be that of a built-in runtime or of a group.

    Returns
    -------
    Runtime
        The instance that the name now stands for.

    Examples
    --------
    >>> class Npu(qpool.runtimes.Runtime):
    ...     name = "npu"
    ...     dtypes = ("int8",)
    >>> qpool.runtimes.register(Npu())
    <Runtime 'npu'>
    >>> "npu" in qpool.runtimes.names()
    True
    >>> qpool.runtimes.unregister("npu")
    """
    _load_plug_ins()  # first, so that none of them replaces this one later
    if isinstance(runtime, type) and issubclass(runtime, Runtime):
        runtime = runtime()
    if not isinstance(runtime, Runtime):
        raise InputTypeError(f"a runtime must subclass qpool.runtimes.Runtime: {runtime!r}")
    _added[checked_name(runtime.name).lower()] = runtime
    return runtime


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+-]*", name):
        raise InputValueError(
            f"a runtime's name must be letters, digits and any of . _ + -, not {name!r}"
        )
    if is_built_in(name) or is_group(name):
        raise InputValueError(f"the name {name!r} is qpool's own: give yours another `name`")
    return name


def unregister(name: str) -> None:
    """Forget a runtime that was registered or installed as a plug-in.

    Parameters
    ----------
    name : str
        Its name.

    Examples
    --------
    >>> name = qpool.runtimes.register(qpool.runtimes.Runtime()).name
    >>> qpool.runtimes.unregister(name)
    >>> name in qpool.runtimes.names()
    False
    """
    _load_plug_ins()
    if _added.pop(str(name).lower(), None) is None:
        raise InputValueError(f"no runtime of your own is named {name!r}")


@in_standard_floats
def load(reference: str) -> Runtime:
    """Run a Python file, and register the runtime that it defines.

    This is what the command line does with `FILE.py:CLASS`. No other function runs a file.

    Parameters
    ----------
    reference : str
        `FILE.py:CLASS`, where CLASS names a subclass of `Runtime` in the file, or an instance.

    Returns
    -------
    Runtime
        The registered instance.

    Examples
    --------
    >>> from pathlib import Path
    >>> source = "import qpool\\nclass Npu(qpool.runtimes.Runtime): name = 'npu'"
    >>> _ = Path("npu.py").write_text(source)
    >>> qpool.runtimes.load("npu.py:Npu")
    <Runtime 'npu'>
    >>> qpool.runtimes.unregister("npu")
    """
    file, _, attribute = reference.rpartition(":")
    path = Path(file).expanduser()
    module_spec = spec_from_file_location(f"qpool_runtime_file_{path.stem}", path)
    if module_spec is None or not attribute.isidentifier():
        raise InputValueError(f"{reference!r} is not of the form FILE.py:CLASS")
    if not path.is_file():
        raise InputValueError(f"cannot load the runtime {reference}: there is no file {file}")
    module = module_from_spec(module_spec)
    sys.modules[module_spec.name] = module  # dataclasses look their module up
    try:
        # Compiled afresh: cached bytecode misses an edit made within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        return register(getattr(module, attribute))
    except (Exception, SystemExit) as error:  # it is the user's code, which may raise anything
        raise InputValueError(f"cannot load the runtime {reference}: {_one_line(error)}") from error


def _every_runtime() -> dict[str, Runtime]:
    _load_plug_ins()
    return {name: _built_in_named(name) for name in _built_in_names} | _added


def _load_plug_ins() -> None:
    """Register each installed plug-in, once. One that fails draws a warning, and is left out."""
    global _plug_ins_are_loaded
    failures = []
    with _plug_ins_lock:
        if _plug_ins_are_loaded:
            return
        _plug_ins_are_loaded = True  # already, since a plug-in may itself ask for names
        from importlib.metadata import entry_points  # slow to import, and seldom needed

        for entry in sorted(entry_points(group=_ENTRY_POINT_GROUP), key=lambda each: each.name):
            try:
                register(entry.load())
            except (Exception, SystemExit) as error:  # another package's code
                cause = _one_line(error)
                failures.append(f"the plug-in {entry.name} ({entry.value}) did not load: {cause}")
    for failure in failures:
        warnings.warn(failure, RuntimeWarning, stacklevel=1)


def _one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())
