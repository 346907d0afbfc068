"""Accounts, their tokens and the dashboard's logins. Of every secret, the database has only a digest."""

import hashlib
import hmac
import secrets
from collections.abc import Collection, Sequence
from contextlib import suppress

from sqlalchemy import delete, func, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from normlab.errors import Conflict, Forbidden, NotFound
from normlab.schema import team
from normlab.schema.tags import ADMIN
from normlab.service.caller import Caller
from normlab.service.context import Service
from normlab.service.quotas import stored_bytes
from normlab.service.store.columns import now
from normlab.service.store.tables import Login, Run, Script, Token, User

TOKEN_PREFIX = "nlt_"
MOST_TOKENS = 100
LOGIN_SECONDS = 30 * 24 * 3600

_HAS_ACCOUNT = User.role.is_not(None) & (User.name != ADMIN)


def list_users(session: Session) -> Sequence[User]:
    return session.scalars(select(User).where(_HAS_ACCOUNT).order_by(User.name)).all()


def add_user(service: Service, new: team.NewUser) -> team.AddedUser:
    """Under the name of one who was removed, it owns what they did."""
    with suppress(IntegrityError), service.database.writing() as session:
        earlier = session.get(User, new.name, with_for_update=True)
        if earlier is None or earlier.role is None:
            user = session.merge(User(name=new.name, role=new.role))
            session.flush()
            service.caller.audit(session, "granted", f"user {new.name}", new.role)
            token = _issue(session, new.name, "first token").token
            return team.AddedUser(**dict(team.User.model_validate(user)), token=token)
    raise Conflict(f"The name {new.name} is taken.")


def change_user(service: Service, name: str, changes: team.UserChanges) -> team.User:
    with service.database.writing() as session:
        user = _lock_account(session, name)
        if changes.role is not None:
            user.role = changes.role
            service.caller.audit(session, "granted", f"user {user.name}", changes.role)
        for limit, most in changes.model_dump(exclude={"role"}, exclude_unset=True).items():
            setattr(user, limit, most)
            service.caller.audit(
                session, "granted", f"user {user.name}", f"{limit}: {'any' if most is None else most}"
            )
    with service.database.reading() as session:
        return describe(session, user)


def describe(session: Session, user: User) -> team.User:
    described = team.User.model_validate(user)
    if user.max_stored_bytes is not None:
        described.stored_bytes = stored_bytes(session, user.name)
    return described


def remove_user(service: Service, name: str) -> None:
    def remove(session: Session) -> None:
        user = _lock_account(session, name)
        user.role = None
        session.execute(delete(Token).filter_by(owner=user.name))
        service.caller.audit(session, "removed", f"user {user.name}")

    service.database.write_even_if_full(remove)


def list_tokens(session: Session, caller: Caller, user: str | None) -> Sequence[Token]:
    return session.scalars(select(Token).filter_by(owner=_holder(caller, user)).order_by(Token.id)).all()


def add_token(service: Service, new: team.NewToken) -> team.AddedToken:
    with service.database.writing() as session:
        user = _lock_account(session, _holder(service.caller, new.user))
        if (
            session.execute(select(func.count(Token.id)).filter_by(owner=user.name)).scalar_one()
            >= MOST_TOKENS
        ):
            raise Conflict(f"{user.name} has {MOST_TOKENS} tokens, which is the limit. Revoke one first.")
        token = _issue(session, user.name, new.name)
        service.caller.audit(session, "granted", f"token {token.id}", f"{new.name}, of {user.name}")
        return token


def revoke_token(service: Service, token_id: int) -> None:
    def revoke(session: Session) -> None:
        if (token := session.get(Token, token_id, with_for_update=True)) is None:
            raise NotFound(f"There is no token {token_id}.")
        _holder(service.caller, token.owner)
        session.delete(token)
        service.caller.audit(session, "revoked", f"token {token_id}", f"{token.name}, of {token.owner}")

    service.database.write_even_if_full(revoke)


def caller_with_token(service: Service, token: str) -> Caller | None:
    query = select(User.name, User.role, Token.id).join(Token).where(Token.digest == _digest(token))
    with service.database.reading() as session:
        row = session.execute(query).first()
        return Caller(row.name, row.role, row.id) if row else _script_with_token(session, token)


def issue_script_token(run: Run) -> str:
    assert run.script is not None
    secret = TOKEN_PREFIX + secrets.token_hex(24)
    run.script.token_digest, run.script.token_attempt = _digest(secret), run.attempt
    return secret


def script_caller(run: Run) -> Caller:
    return Caller(run.owner, "member", attempt=(run.id, run.attempt))


def _script_with_token(session: Session, token: str) -> Caller | None:
    holds = (
        Script.token_digest == _digest(token),
        Script.token_attempt == Run.attempt,
        Run.status == "running",
    )
    run = session.scalar(select(Run).join(Script).where(*holds))
    return script_caller(run) if run else None


def caller_with_login(service: Service, digest: str) -> Caller | None:
    query = select(Login.token_id, User.name, User.role).select_from(Login).outerjoin(Token).outerjoin(User)
    with service.database.reading() as session:
        row = session.execute(query.where(Login.digest == digest, Login.expires_at >= now())).first()
    if row is None:
        return None
    return Caller(row.name, row.role, row.token_id, digest) if row.token_id else Caller(login=digest)


def caller_from_proxy(service: Service, name: str) -> Caller:
    """A newcomer gets an account, if the settings name a role for one. Somebody who was removed does not."""
    with service.database.reading() as session:
        user = session.get(User, name)
    if user is None and (role := service.settings.proxy_role) != "none":
        # A browser's first requests come together.
        with suppress(IntegrityError), service.database.writing() as session:
            session.add(User(name=name, role=role))
            Caller(name, role).audit(session, "granted", f"user {name}", f"{role}, through the proxy")
        return caller_from_proxy(service, name)
    if user is None or user.role is None or name == ADMIN:
        raise Forbidden(f"{name} has no account here. Ask an administrator for one.")
    return Caller(name, user.role)


def still_admitted(session: Session, callers: Collection[Caller]) -> set[Caller]:
    """Those whose account, token and login all still hold. A stream outlasts the request that opened it."""
    if not (others := set(callers) - {Caller()}):
        return set(callers)
    names = set(session.scalars(select(User.name).where(User.role.is_not(None))))
    tokens = {
        None,
        *session.scalars(select(Token.id).where(Token.id.in_({each.token_id for each in others}))),
    }
    claimed = Login.digest.in_({each.login for each in others})
    logins = {None, *session.scalars(select(Login.digest).where(claimed, Login.expires_at >= now()))}
    return {
        each for each in callers if each.name in names and each.token_id in tokens and each.login in logins
    }


def login_digest(secret: str, service_token: str) -> str:
    """Keyed with the service's token, so that a new one ends every login."""
    return hmac.new(service_token.encode(), secret.encode(errors="replace"), hashlib.sha256).hexdigest()


def begin_login(session: Session, digest: str, caller: Caller) -> None:
    session.execute(delete(Login).where(Login.expires_at < now()))
    session.add(Login(digest=digest, expires_at=now(LOGIN_SECONDS), token_id=caller.token_id))


def end_login(session: Session, digest: str) -> None:
    session.execute(delete(Login).filter_by(digest=digest))


def _lock_account(session: Session, name: str) -> User:
    if name.lower() == ADMIN:
        raise Conflict(
            f"{ADMIN} stands for the service's own token, and is no account. "
            "Add one with `normlab users add NAME --role admin`."
        )
    query = select(User).where(User.name == name.lower(), _HAS_ACCOUNT)
    if (user := session.scalar(query.with_for_update())) is None:
        raise NotFound(f"There is no user {name[:100]!r}.")
    return user


def _holder(caller: Caller, user: str | None) -> str:
    if (name := (user or caller.name).lower()) != caller.name and caller.role != "admin":
        raise Forbidden("Only an administrator can see or change somebody else's tokens.")
    return name


def _issue(session: Session, owner: str, name: str) -> team.AddedToken:
    secret = TOKEN_PREFIX + secrets.token_hex(24)
    session.add(token := Token(owner=owner, name=name, digest=_digest(secret)))
    session.flush()
    return team.AddedToken(**dict(team.Token.model_validate(token)), token=secret)


def _digest(token: str) -> str:
    """A token is 192 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
