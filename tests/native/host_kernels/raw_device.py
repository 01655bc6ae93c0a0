"""A mock device in a process of its own, driven through ACL with no communicator."""

import os

from pyhccl_aiv import launcher, mock
from tests.support.acl import Acl

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
DATA_BYTES, FLAG_BYTES, CCL_PADDING_BYTES = 36 * MiB, 4 * MiB, 4 * KiB
VECTOR_CORE_EXCEPTION = 507035
PRELOAD = ("numpy.random", "ml_dtypes", "pyhccl_aiv._inspection")


class Device(Acl):
    def __init__(self, index=0, server=0, release="9.1-late"):
        os.environ["ASCEND_HOME_PATH"] = str(mock.home(release))
        mock.imitate("910_93", server=server)
        launcher.register(device=index, runtime="cann")
        super().__init__()
        self.release, self.stream = release, self.get_output("aclrtCreateStream")

    def synchronize(self):
        """Returns why a kernel faulted, or None."""
        code = self.unchecked.aclrtSynchronizeStreamWithTimeout(self.stream, 120_000)
        message = self.take_message() if code else None
        assert code in (0, VECTOR_CORE_EXCEPTION), message
        return message
