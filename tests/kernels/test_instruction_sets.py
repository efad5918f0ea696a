"""The build has every instruction set that it should, by the word of something other than qpool."""

import os

import pytest

import qpool

try:
    from numpy._core._multiarray_umath import __cpu_features__ as PROCESSOR_HAS
except ImportError:  # before NumPy 2
    from numpy.core._multiarray_umath import __cpu_features__ as PROCESSOR_HAS

# In the order of `available_isas`: NumPy's names for what each needs, and its builds.
FEATURES = {
    "avx2": ["AVX2", "FMA3", "F16C"],
    "avx512": ["AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL"],
    "neon": ["ASIMD"],
}
BUILDS = {"avx2": ["avx2", "avx2_128"], "avx512": ["avx512"], "neon": ["neon"]}


@pytest.mark.skipif(os.environ.get("QPOOL_VECTOR_LOOPS") == "0", reason="built without, on purpose")
def test_every_instruction_set_of_the_processor_was_built(monkeypatch):
    monkeypatch.delenv("QPOOL_MAX_ISA", raising=False)
    wanted = [isa for isa, names in FEATURES.items() if all(map(PROCESSOR_HAS.get, names))]
    assert qpool.build_info().available_isas == ("baseline", *wanted)
    src = qpool.TensorInfo((1, 4, 4, 64), "uint8")
    for isa in wanted:
        for build in BUILDS[isa]:
            row = f"fixed_{build}"
            layer = qpool.PoolingLayer(src, qpool.PoolConfig("max", 2), implementation=row)
            assert layer.implementation == row


def test_build_info_follows_the_cap(monkeypatch):
    available = qpool.build_info().available_isas
    monkeypatch.setenv("QPOOL_MAX_ISA", "baseline")
    info = qpool.build_info()
    assert (info.available_isas, info.enabled_isas) == (available, ("baseline",))
    assert [row.name for row in info.implementations] == ["copy", "settled", "generic"]
