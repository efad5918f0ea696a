import pytest
from commands import qpool_error, qpool_json, qpool_run

import qpool
from qpool._cli import main


def test_the_demo_is_within_half_a_step():
    layers = qpool_json("demo")["layers"]
    assert [layer["status"] for layer in layers] == ["valid"] * 3
    assert 0.4 < max(layer["max_error_steps"] for layer in layers) <= 0.5 + 1e-9
    assert "resnet18.a1_in1k" in qpool_run("demo").output


def test_info_follows_the_cap(monkeypatch):
    assert [row["name"] for row in qpool_json("info")["implementations"]] == list(
        qpool.implementations()
    )
    monkeypatch.setenv("QPOOL_MAX_ISA", "baseline")
    assert qpool_json("info")["enabled_isas"] == ["baseline"]


def test_a_bad_setting_is_a_message(monkeypatch):
    monkeypatch.setenv("QPOOL_NUM_THREADS", "many")
    assert "QPOOL_NUM_THREADS" in qpool_error("info")


@pytest.mark.parametrize("command", main.commands)
def test_help_shows_an_example(command):
    assert f"qpool {command}" in qpool_run(f"{command} --help").output.partition("Example")[2]
