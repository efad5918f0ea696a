"""The public surface as lines of text. Run it to print a new `current_surface.txt`."""

import inspect
from types import ModuleType

import qpool
import qpool.torch
from qpool._cli import main
from qpool._execution.chain import Chain


def public_names(module=qpool, prefix="qpool"):
    """Each name in `__all__` with its value, those of public submodules included."""
    for name in module.__all__:
        value = getattr(module, name)
        if isinstance(value, ModuleType):
            yield from public_names(value, f"{prefix}.{name}")
        else:
            yield f"{prefix}.{name}", value
    if module is qpool:  # it stays out of `__all__`, so that `import qpool` does not load PyTorch
        yield from public_names(qpool.torch, "qpool.torch")


def public_parameters(function):
    """The parameters of a function or class, or None for a class that declares no constructor."""
    try:
        listed = inspect.signature(function).parameters.values()
    except ValueError:  # it takes what its built-in base takes, as a plain exception does
        return None
    return [each for each in listed if not each.name.startswith("_")]


def signature_text(value):
    listed = public_parameters(value) if callable(value) else None
    if listed is None:
        return ""
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in listed]))


def members(kind):
    """A class's public members. A Deployment's base is the machinery that the tools share."""
    ours = [each for each in kind.__mro__ if each.__module__.startswith("qpool") and each != Chain]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    return sorted(name for name in names if not name.startswith("_"))


def lines():
    for name, value in public_names():
        yield name + signature_text(value)
        if inspect.isclass(value):
            for member in members(value):
                yield f"{name}.{member}" + signature_text(getattr(value, member, None))
    for name in qpool.runtimes.names():
        yield f"runtime {name}"
    for name in qpool.runtimes.FEATURES:
        yield f"feature {name}"
    for name, command in sorted(main.commands.items()):
        for parameter in command.params:
            yield f"qpool {name} {' '.join(parameter.opts + parameter.secondary_opts)}"


if __name__ == "__main__":
    print("\n".join(lines()))
