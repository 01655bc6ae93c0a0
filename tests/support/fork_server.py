"""A fresh interpreter that imports modules once and forks a child for each request.

Its children start without the test process's threads and mock state. `multiprocessing` has one such
server per process, and the tests need several, with and without PyTorch.
"""

import atexit
import functools
import importlib
import os
import signal
import socket
import subprocess
import sys
from multiprocessing.connection import Connection

import cloudpickle

from . import REPOSITORY_ROOT


@functools.cache
def connect_to_server(preloaded_modules):
    """Starts the server for this tuple of module names. It exits when the returned socket closes."""
    client, server = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with server:
        command = [sys.executable, "-m", __name__, str(server.fileno()), *preloaded_modules]
        process = subprocess.Popen(command, cwd=REPOSITORY_ROOT, pass_fds=[server.fileno()])
    atexit.register(process.kill)
    return client


def fork_child(preloaded_modules, main, request_connection, connections):
    """Runs `main(*connections)` in a child of the server, and returns its process id.

    `request_connection` is the parent's end of `connections[0]`. The child gets this process's environment,
    directory and output files.
    """
    client = connect_to_server(tuple(preloaded_modules))
    socket.send_fds(client, [b"fork"], [1, 2, *(connection.fileno() for connection in connections)])
    pid = int(client.recv(32))
    request_connection.send((dict(os.environ), os.getcwd(), sys.path))
    request_connection.send_bytes(serialize_callable(main))
    return pid


def serialize_callable(function):
    """Pickles the test modules by value, which keeps pytest's rewritten assertions."""
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name.startswith("tests.") and name.rpartition(".")[2].startswith(("test_", "conftest"))
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(function)
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _run_child(descriptors):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for target, source in enumerate(descriptors[:2], start=1):
        os.dup2(source, target)
        os.close(source)
    connections = [Connection(descriptor) for descriptor in descriptors[2:]]
    environment, directory, sys.path[:] = connections[0].recv()
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    cloudpickle.loads(connections[0].recv_bytes())(*connections)


def _serve_requests(server, preloaded_modules):
    for name in preloaded_modules:
        importlib.import_module(name)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the children.
    while descriptors := socket.recv_fds(server, 32, 8)[1]:
        if (pid := os.fork()) == 0:
            server.close()
            _run_child(descriptors)
            os._exit(1)
        for descriptor in descriptors:
            os.close(descriptor)
        server.send(str(pid).encode())


if __name__ == "__main__":
    _serve_requests(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
