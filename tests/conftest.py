import signal

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.commands import run_command, run_python, start_command, write_script  # noqa: E402, F401

# A shell starts a background job with Ctrl-C ignored, and the processes under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
