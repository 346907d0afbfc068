from tests.cli.conftest import client, normlab  # noqa: F401
from tests.support.stores import store  # noqa: F401
