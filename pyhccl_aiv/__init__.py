"""HCCL's AIV collectives from Python, on Ascend NPUs or between CPU processes."""

import importlib.util

import lazy_loader

# In the source tree `_native` is a directory of type stubs, which Python imports as an empty package.
if not getattr(importlib.util.find_spec(f"{__name__}._native"), "origin", None):
    raise ImportError(
        f"Python found pyhccl_aiv's source tree, {__path__[0]}, which has no compiled extension. To use an "
        "installed copy, start Python in another directory; to use this one, run `pip install --editable .`"
    )

# The names of `__init__.pyi` load on first use: pytest imports this package in every project that has it
# installed, and `pyhccl-aiv run` sizes the BLAS thread pools before NumPy loads.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
