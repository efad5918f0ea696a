"""The public surface as lines of text. Run it to print a new `surface.txt`."""

import inspect
from types import ModuleType

import qpool
from qpool._cli import main


def public_names(module=qpool):
    for name in module.__all__:
        value = getattr(module, name)
        if isinstance(value, ModuleType):
            yield from public_names(value)
        else:
            yield f"{module.__name__}.{name}", value


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in listed if each.name[0] != "_"]
    return str(inspect.Signature(bare))


def members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("qpool")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    return sorted(name for name in names if not name.startswith("_"))


def lines():
    for name, value in public_names():
        if inspect.isclass(value):
            yield name + parameters(value)
            for member in members(value):
                found = getattr(value, member, None)
                yield f"{name}.{member}" + (parameters(found) if callable(found) else "")
        else:
            yield name + (parameters(value) if callable(value) else "")
    for name in qpool.runtimes.names():
        yield f"runtime {name}"
    for name in qpool.runtimes.FEATURES:
        yield f"feature {name}"
    for name, command in sorted(main.commands.items()):
        for parameter in command.params:
            yield f"qpool {name} {' '.join(parameter.opts + parameter.secondary_opts)}"


if __name__ == "__main__":
    print("\n".join(lines()))
