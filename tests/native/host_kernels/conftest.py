import pytest

from tests.native.host_kernels.raw_device import PRELOAD
from tests.native.host_kernels.raw_probe import Probe
from tests.support.processes import RemoteObject


@pytest.fixture(scope="module")
def probe():
    with RemoteObject(Probe, preload=PRELOAD) as remote_probe:
        yield remote_probe
