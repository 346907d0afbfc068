"""A local S3 server."""

import uuid
from contextlib import contextmanager

import httpx
from moto.server import ThreadedMotoServer


class Outage:
    """While it has a `status`, the server answers every request with that."""

    status = None
    refused = 0

    def before(self, application):
        def answer(request, start_response):
            if self.status is None:
                return application(request, start_response)
            self.refused += 1
            start_response(f"{self.status} Outage", [("Content-Length", "0")])
            return []

        return answer


@contextmanager
def s3_bucket(outage=None):
    """A new bucket's URL, and the environment that reaches it."""
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    if outage is not None:
        server._server.app = outage.before(server._server.app)
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    bucket = uuid.uuid4().hex
    httpx.put(f"{endpoint}/{bucket}").raise_for_status()
    environment = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    if outage is not None:
        environment["AWS_MAX_ATTEMPTS"] = "1"  # So that botocore's own retries do not outlast it.
    try:
        yield f"s3://{bucket}/normlab", environment
    finally:
        server.stop()
