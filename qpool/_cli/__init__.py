"""Layer 6: the command line."""

from __future__ import annotations

from collections import UserDict
from importlib import import_module
from typing import Any

import click

import qpool

_MODULE_OF_COMMAND = {
    **{name: name for name in ("audit", "calibrate", "capture", "demo", "fix", "info")},
    **{name: name for name in ("learn", "probe", "validate", "vectors")},
    **dict.fromkeys(("run", "compare", "explain", "identify"), "dumps"),
    "equivalent": "validate",
}


class _Commands(UserDict[str, Any]):
    """The commands by name. Each is held as its module's name, which loads when it is needed."""

    def __getitem__(self, name: str) -> Any:
        entry = self.data[name]
        if isinstance(entry, str):
            return getattr(import_module(f"{__name__}.{entry}"), name)
        return entry


@click.group(
    commands=_Commands(_MODULE_OF_COMMAND),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(qpool.__version__, prog_name="qpool")
def main() -> None:
    """Exact quantized pooling, and what other runtimes make of it.

    \b
    Exit status: 0 fine, 1 a finding, 2 a wrong call or unreadable input, 70 a bug.
    Example:
      qpool audit model.tflite --target acl
    """
