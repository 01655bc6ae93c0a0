"""Helpers that several test directories share. `tests/conftest.py` exports the fixtures."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
VECTOR_DIRECTORY = REPOSITORY_ROOT / "tests" / "vectors"
