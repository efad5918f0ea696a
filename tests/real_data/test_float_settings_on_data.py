"""Runs on data keep the user's floating-point settings and qpool's apart."""

import numpy as np
from branching_networks import OnnxNetwork
from float_settings import settings, under

import qpool

NETWORK = OnnxNetwork()
MODEL, SAMPLES = NETWORK.build(), NETWORK.samples(2)


def test_an_audit_is_the_same_and_the_users_code_has_the_users_settings():
    seen = []

    def samples():
        for sample in SAMPLES:
            seen.append(settings())
            yield sample

    with under("upward"):
        report = qpool.audit(
            MODEL, "mnn", inputs=samples(), progress=lambda *_: seen.append(settings())
        )
        assert seen == [settings()] * 4
    assert report.to_dict() == qpool.audit(MODEL, "mnn", inputs=SAMPLES).to_dict()


def test_a_capture_computes_in_standard_floats_between_its_batches_only():
    expected = qpool.models.capture(MODEL, SAMPLES, dequantize=True)
    with under("upward"):
        before = settings()
        for batch in qpool.models.capture(MODEL, SAMPLES, dequantize=True):
            assert settings() == before
            np.testing.assert_equal(batch, next(expected))
