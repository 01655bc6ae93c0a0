"""Fixtures that run scripts and commands in `tmp_path`, as a user would from a shell."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

COMMAND_TIMEOUT = 200


@pytest.fixture
def write_script(tmp_path):
    """Writes dedented Python source to a file, and returns its path."""

    def write(source, name="script.py"):
        path = tmp_path / name
        path.write_text(textwrap.dedent(source))
        return path

    return write


@pytest.fixture
def start_command(tmp_path):
    """Starts a command in a new session, which is killed when the test ends. Keywords go to `Popen`."""
    processes = []

    def start(*command, env=(), **options):
        search_path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        defaults = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            [str(argument) for argument in command],
            env={**os.environ, "PATH": search_path, **dict(env)},
            text=True,
            start_new_session=True,
            **{"cwd": tmp_path, **defaults, **options},
        )
        processes.append(process)
        return process

    yield start
    for process in processes:
        with process, contextlib.suppress(ProcessLookupError):
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def run_command(start_command):
    """Runs a command to its end. Its exit status must be `status`, unless that is None."""

    def run(*command, status=0, input=None, **options):
        process = start_command(*command, stdin=subprocess.PIPE, **options)
        stdout, stderr = process.communicate(input, timeout=COMMAND_TIMEOUT)
        assert status in (None, process.returncode), f"exit status {process.returncode}\n{stdout}{stderr}"
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    return run


@pytest.fixture
def run_python(write_script, run_command):
    """Runs Python source as a script in a new interpreter. Keywords are those of `run_command`."""
    return lambda source, **options: run_command(sys.executable, write_script(source), **options)
