"""Names the cause when a clone that was never compiled hides the installed package.

Python prefers the module that is compiled from `_kernels.pyx`, so this runs only if there is none.
"""

from pathlib import Path

raise ImportError(
    f"{Path(__file__).parent} is qpool's source, and is not compiled: run make demo beside it, or "
    "start Python in another folder to use an installed qpool"
)
