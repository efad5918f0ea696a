import dask.array as da
import numpy as np
import pytest
from dask.distributed import Client, LocalCluster

from qpool import PoolConfig
from qpool.calibration import calibrate, calibrate_pooling


def test_a_cluster_gives_what_one_process_gives():
    x = np.random.default_rng(0).laplace(size=(24, 8, 8, 6)).astype(np.float32)
    blocks, config = da.from_array(x, (5, 4, 8, 4)), PoolConfig("avg", "global")
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        for axis in (None, -1):
            assert calibrate(blocks, method="mse", axis=axis) == calibrate(
                x, method="mse", axis=axis
            )
        assert calibrate_pooling(blocks, config) == calibrate_pooling(x, config)
        assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
        x[7, 0, 0, 0] = np.nan
        with pytest.raises(ValueError, match=r"block \(1, 0, 0, 0\) holds NaN"):
            calibrate(da.from_array(x, (5, 4, 8, 4)))
