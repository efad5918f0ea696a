from typing import Any

import numpy as np
from numpy.typing import NDArray

class Conversion:
    source_dtype: np.dtype[Any]
    target_dtype: np.dtype[Any]
    def __init__(
        self,
        real: np.dtype[Any],
        stored: np.dtype[Any],
        parameters: NDArray[Any],
        run: int,
        *,
        quantizes: bool,
        with_avx2: bool,
    ) -> None: ...
    def takes(self, source: NDArray[Any], target: NDArray[Any]) -> bool: ...
    def run(self, source: NDArray[Any], target: NDArray[Any], first: int) -> bool: ...
