"""The optional dependency on matplotlib."""

import importlib


def require_matplotlib() -> None:
    """Raises `ModuleNotFoundError`, naming the extra to install, if matplotlib is missing."""
    try:
        importlib.import_module("matplotlib")
    except ModuleNotFoundError as error:
        if error.name != "matplotlib":
            raise
        raise ModuleNotFoundError(
            'plots need matplotlib, which is in the extra `plot`: run `pip install ".[plot]"` in a clone of '
            "pyhccl_aiv, or `pip install matplotlib`",
            name="matplotlib",
        ) from None
