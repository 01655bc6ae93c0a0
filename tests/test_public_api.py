"""The line between public and private, and the docstrings that the API reference is built from."""

import importlib
import inspect
import pkgutil
import re

import pytest

import pyhccl_aiv

PUBLIC_MODULES = ["", ".errors", ".launcher", ".mock", ".moe", ".testing", ".torch"]


def iterate_public_objects(module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isroutine(value) or inspect.isclass(value):
            yield name, value
        if inspect.isclass(value):
            for base in value.__mro__:
                if base.__module__.startswith("pyhccl_aiv"):
                    for member_name, member in vars(base).items():
                        is_callable = inspect.isroutine(member) or isinstance(member, property)
                        if is_callable and not member_name.startswith("_"):
                            yield f"{name}.{member_name}", getattr(value, member_name)


def test_only_the_documented_modules_are_public():
    modules = pkgutil.walk_packages(pyhccl_aiv.__path__, "pyhccl_aiv.")
    public = {module.name for module in modules if "._" not in module.name and "mock_home" not in module.name}
    assert public == {f"pyhccl_aiv{suffix}" for suffix in PUBLIC_MODULES[1:]}


@pytest.mark.parametrize("suffix", PUBLIC_MODULES)
def test_public_docstrings_exist_and_name_every_parameter(suffix):
    problems = []
    for name, value in iterate_public_objects(importlib.import_module(f"pyhccl_aiv{suffix}")):
        docstring = inspect.getdoc(value)
        if not docstring or docstring.startswith(f"{name}("):  # A dataclass generates its signature.
            problems.append(f"{name} has no docstring")
        elif "Args:" in docstring and inspect.isfunction(value):
            parameters = set(inspect.signature(value).parameters) - {"self", "cls"}
            problems += [f"{name} omits {p}" for p in parameters if not re.search(rf"\b{p}\b", docstring)]
    assert not problems
