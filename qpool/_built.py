"""Names the cause when a clone that was never compiled hides the installed package."""

from importlib.util import find_spec
from pathlib import Path

if find_spec("qpool._kernels") is None:
    raise ImportError(
        f"{Path(__file__).parent} is qpool's source, and is not compiled: run make demo beside "
        "it, or start Python in another folder to use an installed qpool"
    )
