"""Runs a test marked `@pytest.mark.ranks(2, 4)` on that many ranks of the mock.

pytest loads this module in every project that has the package installed, so it imports the rest on first use.
"""

from __future__ import annotations

import inspect
import sys
import warnings
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pytest

from ._npu_stub import enable_npu_stub, get_npu_stub_environment

if TYPE_CHECKING:
    from .._communicator import Communicator

# The text of the report for a test that failed or was skipped on its ranks.
_REPORT_TEXT = pytest.StashKey[str]()


@dataclass(frozen=True)
class _JobSpec:
    """The value of the `comm` argument in pytest's own process, which is not a rank."""

    size: int
    options: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"comm.{name}: `comm` exists only in the test's body, as fixtures run outside the ranks"
        )


@dataclass(frozen=True)
class _RankOutcome:
    """A rank's call of `pytest.skip` or `pytest.xfail`."""

    is_xfail: bool
    reason: str


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("pyhccl_aiv").addoption(
        "--npu-stub",
        action="store_true",
        help="replace torch_npu with pyhccl_aiv's stub, whose NPUs are the devices of the strict mock",
    )


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.known_args_namespace.npu_stub:  # Before a conftest.py can import torch_npu.
        enable_npu_stub()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "ranks(*sizes, **options): run the test on each number of pyhccl_aiv ranks, passing `comm`"
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("ranks")
    if marker is None:
        return
    if not marker.args or not all(type(size) is int and size > 0 for size in marker.args):
        pytest.fail(
            f"{metafunc.definition.name}: `ranks` takes numbers of ranks, such as (2, 4), not {marker.args}",
            pytrace=False,
        )
    if "comm" not in metafunc.fixturenames:  # The body uses the package's functions or torch.distributed.
        metafunc.fixturenames.append("comm")
    metafunc.parametrize(
        "comm",
        [_JobSpec(size, {"runtime": "mock", **marker.kwargs}) for size in marker.args],
        ids=[f"ranks={size}" for size in marker.args],
    )


def _get_job_spec(item: pytest.Item) -> _JobSpec | None:
    spec = item.callspec.params.get("comm") if hasattr(item, "callspec") else None
    return spec if isinstance(spec, _JobSpec) else None


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("ranks") and _get_job_spec(item) is None:  # It would pass without any rank.
        pytest.fail("`ranks` cannot mark a single parameter or a unittest.TestCase", pytrace=False)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    spec = _get_job_spec(pyfuncitem)
    if spec is None:
        return None
    __tracebackhide__ = True
    from .._job.failures import describe_failures
    from .._job.spawning import run_ranks

    arguments = _collect_arguments(pyfuncitem)
    takes_comm = arguments.pop("comm", None) is not None
    filters = _list_warning_filters()
    job = run_ranks(_run_body, spec.size, pyfuncitem.obj, arguments, takes_comm, filters, **spec.options)
    outcomes = [outcome for _, outcome in sorted(job.results.items()) if outcome]
    # A rank that skips leaves its peers waiting, and their errors do not fail the test.
    if job.failures and not (outcomes and job.failures[0].is_secondary):
        cause = job.failures[0]
        text = describe_failures(job.failures, spec.size)
        # pytest's short summary shows the first line.
        pyfuncitem.stash[_REPORT_TEXT] = (
            f"rank {cause.rank} {cause.summary}\n\n{text}" if cause.traceback else text
        )
        raise cause.to_error(spec.size)  # For `xfail(raises=...)`.
    if outcomes and outcomes[0].is_xfail:
        pytest.xfail(outcomes[0].reason)
    if outcomes:
        pyfuncitem.stash[_REPORT_TEXT] = f"Skipped: {outcomes[0].reason}"
        pytest.skip(outcomes[0].reason)
    return True


def _collect_arguments(item: pytest.Function) -> dict[str, Any]:
    """Returns the fixtures and parameters that the test function takes."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        signature = inspect.signature(item.obj, annotation_format=Format.STRING)
    else:
        signature = inspect.signature(item.obj)
    return {
        name: item.funcargs[name]
        for name, parameter in signature.parameters.items()
        if name in item.funcargs and parameter.default is parameter.empty
    }


def _list_warning_filters() -> list[Any]:
    """Returns the filters if one can fail a test. Otherwise the ranks need not import their categories."""
    can_fail = any(
        action == "error" and category.__module__ != "pytest"
        for action, _, category, _, _ in warnings.filters
    )
    return list(warnings.filters) if can_fail else []


def _run_body(
    comm: Communicator,
    body: Callable[..., object],
    arguments: dict[str, Any],
    takes_comm: bool,
    filters: list[Any],
) -> _RankOutcome | None:
    try:
        with warnings.catch_warnings():
            warnings.filters = [*filters, *warnings.filters]
            result = body(**arguments, **({"comm": comm} if takes_comm else {}))
    except (pytest.skip.Exception, pytest.xfail.Exception) as outcome:
        return _RankOutcome(isinstance(outcome, pytest.xfail.Exception), outcome.msg or "")
    if inspect.iscoroutine(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError("a test marked `ranks` must be a plain function: this one's body never ran")
    return None


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    outcome = yield
    if call.when == "call" and _REPORT_TEXT in item.stash:
        report, text = outcome.get_result(), item.stash[_REPORT_TEXT]
        del item.stash[_REPORT_TEXT]
        if report.failed:
            report.longrepr = text
        elif isinstance(report.longrepr, tuple):  # A skip: its location is the test, and not this module.
            report.longrepr = str(item.path), (item.location[1] or 0) + 1, text


@pytest.fixture
def mock_record() -> Callable[..., Any]:
    """Provides `pyhccl_aiv.mock.record`, which records the ACL calls in its block.

    It acts on the process that runs the test's body: each rank in a test marked `ranks`, otherwise pytest's.
    """
    from .. import mock

    return mock.record


@pytest.fixture
def mock_fail() -> Callable[..., Any]:
    """Provides `pyhccl_aiv.mock.fail`, which makes an ACL function return an error in its block.

    It acts on the process that runs the test's body: each rank in a test marked `ranks`, otherwise pytest's.
    """
    from .. import mock

    return mock.fail


@pytest.fixture
def npu_stub(monkeypatch: pytest.MonkeyPatch) -> None:
    """Enables the `torch_npu` stub on the ranks that this test starts, by the `ranks` marker or by `spawn`.

    Unlike `--npu-stub` it leaves pytest's own process, and so the other tests, unchanged. The test's body
    imports `torch_npu` itself if it needs that name. See `pyhccl_aiv.testing.enable_npu_stub`.
    """
    environment = get_npu_stub_environment()
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(environment["PYTHONPATH"].partition(":")[0])
