"""Forty layers drawn at random from the distinct pools of 180 published networks, as NHWC."""

from suite import END, P0, P1, Layer

Shape = tuple[int, int, int, int]
KINDS = ("int8", "float32")


def _name(operation: str, shape: Shape) -> str:
    batch, height, width, channels = shape
    return f"{operation}-{height}x{width}x{channels}" + (f"-b{batch}" if batch > 1 else "")


def _global_average(shape: Shape) -> Layer:
    kinds = (*KINDS, "int8-rq")
    return Layer(_name("avg-global", shape), "avg", shape, shape[1:3], (1, 1), P0, kinds)


def _global_max(shape: Shape) -> Layer:
    return Layer(_name("max-global", shape), "max", shape, shape[1:3], (1, 1), P0, KINDS)


def _tiled_max(shape: Shape, window: tuple[int, int] = (2, 2)) -> Layer:
    """A max whose stride is its window."""
    name = _name(f"max-{window[0]}x{window[1]}", shape)
    return Layer(name, "max", shape, window, window, P0, KINDS)


def _overlapping_max(shape: Shape, pads: tuple[int, int, int, int] = P0) -> Layer:
    return Layer(_name("max-3x3s2", shape), "max", shape, (3, 3), (2, 2), pads, KINDS)


LAYERS = (
    _global_average((1, 4, 4, 128)),
    _global_average((1, 4, 4, 256)),
    _global_average((1, 4, 4, 384)),
    _global_average((1, 5, 5, 1280)),
    _global_average((1, 6, 6, 768)),
    _global_average((1, 7, 7, 1024)),
    _global_average((1, 7, 7, 1280)),
    _global_average((1, 9, 16, 96)),
    _global_average((1, 9, 16, 128)),
    _global_average((1, 12, 8, 256)),
    _global_average((1, 14, 14, 72)),
    _global_average((1, 14, 14, 144)),
    _global_average((1, 16, 16, 32)),
    _global_average((1, 20, 20, 120)),
    _global_average((1, 26, 26, 120)),
    _global_average((1, 33, 33, 160)),
    _global_average((1, 36, 64, 16)),
    _global_average((1, 36, 64, 32)),
    _global_average((1000, 4, 4, 128)),
    _global_max((1, 1, 2, 512)),
    _global_max((1, 2, 2, 25)),
    _global_max((1, 8, 8, 64)),
    _tiled_max((1, 14, 14, 512)),
    _tiled_max((1, 16, 16, 64)),
    _tiled_max((1, 16, 20, 16)),
    _tiled_max((1, 16, 80, 48)),
    _tiled_max((1, 22, 160, 16)),
    _tiled_max((1, 49, 40, 16)),
    _tiled_max((1, 64, 64, 28)),
    _tiled_max((1, 90, 160, 64)),
    _tiled_max((1, 112, 112, 16)),
    _tiled_max((1, 112, 112, 128)),
    _tiled_max((1, 120, 160, 64)),
    _tiled_max((1, 128, 1, 4), (8, 1)),
    _tiled_max((1, 150, 150, 32)),
    _tiled_max((1, 360, 640, 32)),
    _overlapping_max((1, 16, 16, 8), P1),
    _overlapping_max((1, 18, 18, 128)),
    _overlapping_max((1, 109, 109, 96)),
    _overlapping_max((200, 16, 16, 32), END),
)
