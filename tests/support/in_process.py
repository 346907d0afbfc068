"""The API in the test's own process."""

from contextlib import closing, contextmanager

from fastapi.testclient import TestClient

from normlab.service.context import Service
from normlab.web.app import PREFIX, create_app


@contextmanager
def api_client(settings, *, as_owner=True):
    """Its `service` attribute is the API's own `Service`."""
    service = Service.open(settings)
    app = create_app(service, is_owner=lambda _: as_owner)  # There is no socket to ask the kernel about.
    with closing(service.database), TestClient(app, f"http://localhost{PREFIX}") as client:
        client.service = service
        yield client
