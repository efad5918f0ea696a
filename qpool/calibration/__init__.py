"""Choosing scales and zero points from sample activations.

`METHODS` names the ways to choose: "minmax", "percentile", "entropy" and "mse".
"""

from qpool.calibration._methods import METHODS, check_options
from qpool.calibration._observer import Observer, calibrate
from qpool.calibration._pooling import PoolingCalibration, calibrate_pooling
from qpool.calibration._scores import (
    MethodScore,
    MethodScores,
    SavedCalibration,
    load_calibration,
    load_quant_params,
    score_methods,
)

__all__ = [
    "METHODS",
    "MethodScore",
    "MethodScores",
    "Observer",
    "PoolingCalibration",
    "SavedCalibration",
    "calibrate",
    "calibrate_pooling",
    "check_options",
    "load_calibration",
    "load_quant_params",
    "score_methods",
]
