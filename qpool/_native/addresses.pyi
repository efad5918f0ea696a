from typing import Any

import numpy as np
from numpy.typing import NDArray

class ArrayMaker:
    def __init__(self, shape: tuple[int | None, ...], dtype: np.dtype[Any]) -> None: ...
    def at(self, address: int, /) -> NDArray[Any]: ...
