"""The dashboard's logins. A browser holds a random secret, and the database only its digest."""

import hashlib
import hmac
from collections.abc import Collection

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from normlab.service.store.columns import now
from normlab.service.store.tables import Login

LOGIN_SECONDS = 30 * 24 * 3600


def digest_of(secret: str, token: str) -> str:
    """Keyed with the service's token, so that a new token ends every login."""
    return hmac.new(token.encode(), secret.encode(errors="replace"), hashlib.sha256).hexdigest()


def begin(session: Session, digest: str) -> None:
    session.execute(delete(Login).where(Login.expires_at < now()))
    session.add(Login(digest=digest, expires_at=now(LOGIN_SECONDS)))


def end(session: Session, digest: str) -> None:
    session.execute(delete(Login).filter_by(digest=digest))


def valid_among(session: Session, digests: Collection[str]) -> set[str]:
    query = select(Login.digest).where(Login.digest.in_(digests), Login.expires_at >= now())
    return set(session.scalars(query))
