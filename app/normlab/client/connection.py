"""HTTP to a service, with its failures as the exceptions of `normlab.errors`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from normlab import errors
from normlab.loopback import is_loopback
from normlab.schema.answers import Problem

Answer = TypeVar("Answer", bound=BaseModel)

DEFAULT_URL = "http://127.0.0.1:8000"
_CONNECT_SECONDS = 5
_ERRORS = {
    error.status: error
    for error in (
        errors.Forbidden,
        errors.NotFound,
        errors.Deleted,
        errors.Conflict,
        errors.TooLarge,
        errors.Unavailable,
    )
}


class Connection:
    def __init__(self, url: str | None, token: str | None, timeout: float) -> None:
        address = _parse_address((url or os.environ.get("NORMLAB_URL") or DEFAULT_URL).strip())
        token = (token or os.environ.get("NORMLAB_TOKEN", "")).strip()
        if token and not (token.isascii() and token.isprintable()):
            raise errors.Unauthorized(
                "The token has a character that HTTP cannot carry; check NORMLAB_TOKEN."
            )
        self.url = str(address.copy_with(userinfo=b"")).rstrip("/")
        self._http = httpx.Client(
            base_url=f"{self.url}/api/v1",
            headers={"Authorization": f"Bearer {token}"} if token else None,
            timeout=httpx.Timeout(timeout, connect=_CONNECT_SECONDS),
            trust_env=not is_loopback(address.host),  # A proxy cannot reach this machine's loopback.
            verify=httpx.create_ssl_context(),  # This reads SSL_CERT_FILE on loopback too.
        )

    def close(self) -> None:
        self._http.close()

    def ask(self, shape: type[Answer], method: str, path: str, **request: Any) -> Answer:
        content = self.send(method, path, **request)
        try:
            return shape.model_validate_json(content)
        except ValidationError as error:
            message = (
                f"{self.url} does not answer as this normlab expects. Check the address, or upgrade normlab."
            )
            raise errors.NormlabError(message) from error

    def send(self, method: str, path: str, **request: Any) -> bytes:
        with self.stream(method, path, **request) as response:
            return response.read()

    @contextmanager
    def stream(
        self, method: str, path: str, params: dict[str, Any] | None = None, **request: Any
    ) -> Iterator[httpx.Response]:
        given = {name: value for name, value in (params or {}).items() if value is not None}
        try:
            with self._http.stream(method, path, params=given, **request) as response:
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            remedy = "Start it with `normlab serve`, or set NORMLAB_URL."
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                remedy = "If its certificate is from an authority of your own, name that in SSL_CERT_FILE."
            raise errors.Unavailable(f"Cannot reach normlab at {self.url} ({error}). {remedy}") from None
        except httpx.RequestError as error:
            cause = str(error) or type(error).__name__
            raise errors.Unavailable(f"The connection to {self.url} broke off ({cause}).") from None

    def _refusal(self, response: httpx.Response) -> errors.NormlabError:
        try:
            problem = Problem.model_validate_json(response.read())
        except ValidationError:
            # A proxy's own page, or another program at this address.
            if response.status_code == errors.TooLarge.status:
                return errors.TooLarge(
                    f"A proxy in front of {self.url} refuses a request of this size. "
                    "Raise its limit, which in nginx is client_max_body_size."
                )
            kind = errors.Unavailable if response.status_code in (502, 503, 504) else errors.NormlabError
            status = f"{response.status_code} {response.reason_phrase}"
            return kind(f"{self.url} answered {status}, and not as normlab does. Check the address.")
        if problem.status == errors.Invalid.status:
            return errors.Invalid(problem.errors)
        if problem.status == errors.Unauthorized.status:
            return errors.Unauthorized(
                f"{self.url} needs its token, or one of yours that is not revoked: set NORMLAB_TOKEN. "
                "One that was started without a token keeps one in its data folder, in normlab.token."
            )
        return _ERRORS.get(problem.status, errors.NormlabError)(problem.detail)


def _parse_address(url: str) -> httpx.URL:
    refusal = errors.Invalid.at("url", "must be an address such as http://127.0.0.1:8000; check NORMLAB_URL")
    try:
        address = httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL:
        raise refusal from None
    if address.scheme not in ("http", "https") or not address.host or (address.port or 0) > 65535:
        raise refusal
    return address
