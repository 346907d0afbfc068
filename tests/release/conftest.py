import pytest

from tests.release.record import VERSIONS


@pytest.fixture(scope="module", params=sorted(VERSIONS.iterdir()), ids=lambda folder: folder.name)
def release(request):
    """The folder of what one released version recorded."""
    return request.param
