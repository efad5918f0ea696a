from typing import Any

from numpy.typing import NDArray

class Settler:
    def __init__(
        self,
        starts: NDArray[Any],
        places: NDArray[Any],
        offsets: NDArray[Any],
        channels: tuple[int, int],
        steps: tuple[int, int],
        program: NDArray[Any],
        terms: NDArray[Any],
        thresholds: NDArray[Any],
    ) -> None: ...
    def run(self, x: NDArray[Any], low: NDArray[Any], high: NDArray[Any]) -> None: ...
