from tests.launcher.fixtures import clear_hccl_variables, install  # noqa: F401
