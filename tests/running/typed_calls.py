"""What a type checker tells a caller. `make lint` runs mypy on this file; nothing calls it.

mypy reports an ignore that is not needed, so each one here asserts that the call is refused.
"""

from typing import Any, assert_type

from numpy.typing import NDArray

import qpool

Array = NDArray[Any]
Pair = tuple[Array, Array]


def results(x: Array, config: qpool.PoolConfig, flag: bool) -> None:
    assert_type(qpool.pool(x, config), Array)
    assert_type(qpool.pool(x, config, return_indices=False, threads=1), Array)
    assert_type(qpool.pool(x, config, return_indices=True, layout="NCHW"), Pair)
    assert_type(qpool.pool(x, config, return_indices=flag), Array | Pair)
    assert_type(qpool.max_pool(x, 2, stride=(1, 2)), Array)
    assert_type(qpool.max_pool(x, 2, return_indices=True, runtime="torch"), Pair)
    assert_type(qpool.max_pool(x, 2, return_indices=flag), Array | Pair)
    assert_type(qpool.avg_pool(x, 2, padding="same"), Array)
    assert_type(qpool.global_avg_pool(x, keep_dims=False), Array)


def mistakes(x: Array, config: qpool.PoolConfig) -> None:
    qpool.pool(x, config, return_indices=True, thread=1)  # type: ignore[call-overload]
    qpool.max_pool(x, 2, return_indices=True, quant=0.5)  # type: ignore[call-overload]
    qpool.avg_pool(x, 2, strides=2)  # type: ignore[call-arg]
    qpool.global_avg_pool(x, threads="2")  # type: ignore[arg-type]
