"""Choosing scales and zero points from sample activations."""

from qpool.calibration._observer import Observer, calibrate
from qpool.calibration._pooling import PoolingCalibration, calibrate_pooling
from qpool.calibration._results import load_quant_params

__all__ = ["Observer", "PoolingCalibration", "calibrate", "calibrate_pooling", "load_quant_params"]
