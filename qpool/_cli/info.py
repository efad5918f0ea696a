"""`qpool info`."""

from __future__ import annotations

from dataclasses import asdict

import click

import qpool
from qpool._cli.failures import Command
from qpool._cli.terminal import finish, json_option, say, show_json, show_table
from qpool._core.codes import MEANINGS
from qpool.runtimes import Device, Runtime

_GROUPS = ("arm", "x86", "micro")


@click.command(cls=Command)
@click.argument("device", nargs=-1)
@json_option
def info(device: tuple[str, ...], as_json: bool) -> None:
    """Show the runtimes and this build of qpool, or find the runtime for a DEVICE.

    Given a problem code, it says what the code means.

    \b
    Examples:
      qpool info
      qpool info android phone with LiteRT
      qpool info cortex-m55
      qpool info offset-rounded
    """
    if not device:
        _describe_installation(as_json)
        return
    if (words := " ".join(device)) in MEANINGS:
        if as_json:
            show_json({"code": words, "meaning": MEANINGS[words]})
        else:
            say(f"{words}: {MEANINGS[words]}.")
        return
    found = qpool.runtimes.devices(words)
    if as_json:
        show_json({"devices": [asdict(each) for each in found]})
    else:
        if not found[0].runtimes:
            say(f"No runtime matches {words!r}. qpool info lists the devices that have one.")
        for each in found:
            _show_device(each)
    finish(any(each.runtimes for each in found))


def _show_device(device: Device) -> None:
    say(f"For {device.description}:", "bold")
    for runtime in qpool.runtimes.select(device.runtimes):
        say(f"  {runtime.name}: {runtime.version}, for {runtime.processor}")
        versions = runtime.measured_versions and f", in versions {runtime.measured_versions}"
        say(f"    measured on {runtime.measured_on}{versions}", "dim")
    say(f"  {device.note}")


def _list_devices() -> None:
    rows = (
        (each.description, ", ".join(each.runtimes) or "none") for each in qpool.runtimes.devices()
    )
    show_table(["if you have", "use"], rows)


def _describe_installation(as_json: bool) -> None:
    runtimes, build = qpool.runtimes.select("all"), qpool.build_info()
    groups = {group: qpool.runtimes.names(group) for group in _GROUPS}
    if as_json:
        show_json(
            {
                "version": qpool.__version__,
                **asdict(build),
                "runtimes": [_entry(runtime) for runtime in runtimes],
                "groups": groups,
                "devices": [asdict(each) for each in qpool.runtimes.devices()],
            }
        )
        return
    say(f"qpool {qpool.__version__}", "bold")
    available, enabled = ", ".join(build.available_isas), ", ".join(build.enabled_isas)
    say(f"Instruction sets: {available} (in use: {enabled})")
    say(f"Threads: {build.threads}")
    say()
    _list_devices()
    say("qpool info DEVICE says how to choose among them, and what was not measured.", "dim")
    say()
    entries = (_entry(runtime).values() for runtime in runtimes)
    show_table(["runtime", "version", "also", "processor", "measured on"], entries)
    say("Nothing was measured on Arm silicon: those libraries ran under emulation.", "dim")
    say()
    show_table(["group", "runtimes"], ((name, ", ".join(names)) for name, names in groups.items()))
    say()
    rows = ((row.name, row.isa, row.takes) for row in build.implementations)
    show_table(["implementation (first match wins)", "needs", "takes"], rows)


def _entry(runtime: Runtime) -> dict[str, str]:
    return {
        key: getattr(runtime, key)
        for key in ("name", "version", "measured_versions", "processor", "measured_on")
    }
