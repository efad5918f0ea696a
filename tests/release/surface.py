"""The public surface as lines of text. Run it to print a new `current_surface.txt`."""

import ast
import inspect
import re
from types import ModuleType

import qpool
import qpool.torch
from qpool._cli import main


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
    ours = [base for base in kind.__mro__ if base.__module__.startswith("qpool")]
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


def breaks(released_lines, current_lines):
    """Each way in which a program written for one surface could fail on a later one."""
    released, current = _entries(released_lines), _entries(current_lines)
    for name, signature in released.items():
        if name not in current:
            yield f"{name} is gone"
        elif signature and not current[name]:
            yield f"{name} cannot be called"
        elif signature:
            changes = _signature_breaks(_parse(signature), _parse(current[name]))
            yield from (f"{name}: {change}" for change in changes)


def _entries(surface_lines):
    """The text of each name's signature, which is empty for what is not called."""
    entries = {}
    for line in surface_lines:
        if line.startswith("qpool "):
            # Nobody types the name of a command's positional argument, so only flags count.
            _, command, *spellings = line.split()
            entries[f"qpool {command}"] = ""
            entries |= {f"qpool {command} {flag}": "" for flag in spellings if flag.startswith("-")}
        else:
            name, parenthesis, rest = line.partition("(")
            entries[name] = parenthesis + rest
    return entries


def _parse(text):
    """The parameters of a signature's text, with each default as its source text."""
    text = re.sub(r"=<[^>]*>", "=...", text)  # such as a dataclass's <factory>
    arguments = ast.parse(f"def function{text}: pass").body[0].args
    Parameter = inspect.Parameter

    def parameter(node, kind, default=None):
        default = Parameter.empty if default is None else ast.unparse(default)
        return Parameter(node.arg, kind, default=default)

    positional = [(node, Parameter.POSITIONAL_ONLY) for node in arguments.posonlyargs]
    positional += [(node, Parameter.POSITIONAL_OR_KEYWORD) for node in arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    listed = [parameter(*pair, default) for pair, default in zip(positional, defaults, strict=True)]
    if arguments.vararg:
        listed.append(parameter(arguments.vararg, Parameter.VAR_POSITIONAL))
    for node, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        listed.append(parameter(node, Parameter.KEYWORD_ONLY, default))
    # `**options` may become named keywords. The tests of each such function hold it to them.
    return {each.name: each for each in listed}


def _signature_breaks(released, current):
    for position, (name, old) in enumerate(released.items()):
        new = current.get(name)
        if new is None:
            yield f"{name} is gone"
        elif new.kind != old.kind:
            yield f"{name} was {old.kind.description}, and is {new.kind.description}"
        elif old.default is not old.empty and new.default != old.default:
            yield f"{name} has another default"
        elif old.kind != old.KEYWORD_ONLY and list(current).index(name) != position:
            yield f"{name} has moved"
    for name, new in current.items():
        if name not in released and new.default is new.empty and new.kind != new.VAR_POSITIONAL:
            yield f"{name} is new, and has no default"


if __name__ == "__main__":
    print("\n".join(lines()))
