import pytest

import pyhccl_aiv as aiv
from tests.launcher.fixtures import clear_hccl_variables, install  # noqa: F401
from tests.support.acl import Acl


@pytest.fixture
def acl():
    """The ACL calls that a user of the raw launcher makes, on a 910B whose kernels are registered."""
    aiv.mock.imitate()
    aiv.launcher.register(runtime="mock")
    acl = Acl()
    yield acl
    acl.close()
    aiv.mock.imitate()
    aiv.launcher.register(runtime="mock")
