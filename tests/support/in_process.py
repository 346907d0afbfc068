"""The API in the test's own process."""

from contextlib import closing, contextmanager

from fastapi.testclient import TestClient

from normlab.service.context import Service
from normlab.web.app import PREFIX, create_app


@contextmanager
def api_client(settings):
    """Its `service` attribute is the API's own `Service`."""
    service = Service.open(settings)
    with closing(service.database), TestClient(create_app(service), f"http://localhost{PREFIX}") as client:
        client.service = service
        yield client
