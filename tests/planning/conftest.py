from tests.networks.conftest import folder  # noqa: F401
