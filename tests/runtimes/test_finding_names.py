"""From what a user has, or types, to a runtime's name."""

import json

import numpy as np
import pytest
from commands import qpool_error, qpool_run

import qpool
from qpool import runtimes

LAYER = "--op avg -k 2 --shape 1x4x4x8 --dtype int8 --scale 0.1"


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("an Android phone with LiteRT", "tflite-xnnpack-arm"),
        ("android tflite", "tflite-xnnpack-arm"),
        ("a Cortex-M55", "tflite-micro"),
        ("Arm Cortex-M", "tflite-micro"),
        ("CMSIS", "tflite-micro"),
        ("cortex-a53", "acl"),
        ("Ethos-U", "ethos-u55"),
        ("ExecuTorch", "executorch"),
        ("a Raspberry Pi with ONNX Runtime", "onnxruntime-arm"),
        ("ethos-u65", "ethos-u55"),
    ],
)
def test_a_device_leads_to_its_name(words, name):
    assert [device.runtimes[0] for device in runtimes.devices(words)] == [name]
    shown = qpool_run(f"info {words}").output
    assert name in shown
    assert runtimes.get(name).measured_on in shown


def test_some_device_leads_to_every_runtime():
    reached = {name for device in runtimes.devices() for name in device.runtimes}
    assert reached == set(runtimes.names()) - {"exact"}


def test_a_device_with_no_model_leads_to_the_probe():
    assert "qpool probe" in qpool_run("info rockchip", 1).output
    assert "no model of that library" in qpool_run("info abacus", 1).output


def test_every_real_runtime_says_where_it_was_measured():
    for runtime in runtimes.select("all")[1:]:
        assert runtime.measured_on
        if "arm" in runtime.device_groups:
            assert "emulat" in runtime.measured_on


def test_the_groups_hold_the_devices_of_their_kind():
    arm, x86, micro = (set(runtimes.names(group)) for group in ("arm", "x86", "micro"))
    assert micro == {"tflite-micro", "cmsis-nn", "ethos-u55", "ethos-u85"}
    assert arm == {name for name in runtimes.names() if name.startswith("acl") or "-arm" in name}
    assert x86 == set(runtimes.names()) - arm - micro - {"exact", "tosa"}
    assert (
        set(json.loads(qpool_run(f"validate {LAYER} -r micro --json").output)["runtimes"]) == micro
    )


@pytest.mark.parametrize(
    ("typed", "suggestion"),
    [
        ("tflite_micro", "Did you mean 'tflite-micro'"),
        ("acll", "Did you mean 'all' or 'acl'"),
        ("cmsis", "Did you mean 'cmsis-nn'"),
        ("cortex-m55", "Did you mean 'tflite-micro' or 'cmsis-nn'"),
        ("tensorrt", "qpool probe"),
        ("arm", "It is a group, and one runtime is needed: choose from acl, "),
        ("zzz", "Choose from exact, acl"),
    ],
)
def test_an_unknown_name_suggests_the_nearest(typed, suggestion):
    with pytest.raises(ValueError, match=suggestion):
        runtimes.get(typed)
    assert suggestion in " ".join(qpool_error(f"equivalent exact {typed} {LAYER}").split())


def test_a_verdict_has_its_processor_close_by():
    x, config = np.zeros((1, 2, 2, 1), np.int8), qpool.PoolConfig("avg", 2)
    for shown in (
        qpool_run(f"validate {LAYER} -r acl").output,
        qpool_run(f"equivalent exact acl {LAYER}", 1).output,
        repr(qpool.compare(x, config, runtimes="acl")),
        repr(qpool.explain(x, config, (0, 0, 0, 0), runtimes="acl")),
    ):
        assert "On Arm Neoverse N1: acl" in shown


@pytest.mark.parametrize("words", ["Raspberry Pi ncnn", "esp32 esp-dl", "android tvm"])
def test_another_library_on_a_known_device_has_no_model(words):
    assert "no model of that library" in qpool_run(f"info {words}", 1).output


@pytest.mark.parametrize("words", ["stm32", "STM32H743", "esp32-s3"])
def test_a_microcontroller_leads_to_tflite_micro(words):
    output = qpool_run(f"info {words}").output
    assert "tflite-micro" in output
