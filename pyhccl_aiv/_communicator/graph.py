"""Captured calls."""

from .._native import communicator as _native


class Graph:
    """The calls that `Communicator.capture` recorded. It keeps their arrays and the communicator alive."""

    def __init__(self, comm: _native.Collectives, core: _native.Core, captured: _native.Graph) -> None:
        self._comm = comm  # Its finalizer would close `core`.
        self._core = core
        self._captured = captured

    def replay(self) -> None:
        """Runs the captured calls on the current contents of their arrays.

        Every rank must replay the same graph. The version counter of each output tensor is incremented.

        Raises:
            ValueError: If counts or displacements that a captured call was given have changed since, or
                a captured tensor has moved to other memory.
            UnsupportedError: If the capture has not ended, or ended with an exception.
            MismatchError: If a peer makes another call, or replays another graph.
        """
        self._core.replay(self._captured)
