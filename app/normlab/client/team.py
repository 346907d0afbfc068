"""Accounts, their tokens, the audit log and the trash."""

from normlab.client.base import BaseClient, segment
from normlab.schema.answers import Page
from normlab.schema.listings import Listing
from normlab.schema.team import (
    AddedToken,
    AddedUser,
    AuditEntry,
    AuditLog,
    Role,
    Token,
    TrashEntry,
    TrashPage,
    User,
)


class Team(BaseClient):
    def me(self) -> User:
        """Whom the service takes you for."""
        return self._get(User, "/me")

    def add_user(self, name: str, role: Role = "member") -> AddedUser:
        """Make an account. The answer has its first `token`, which is never shown again."""
        return self._connection.ask(AddedUser, "POST", "/users", json={"name": name, "role": role})

    def users(self) -> Listing[User]:
        """The accounts."""
        return Listing(self._get(Page[User], "/users").items)

    def update_user(self, name: str, **changes: object) -> User:
        """Change an account's `role`, `max_running_jobs` or `max_stored_bytes`. None lifts a limit."""
        return self._connection.ask(User, "PATCH", f"/users/{segment(name)}", json=changes)

    def remove_user(self, name: str) -> None:
        """End an account with its tokens. What it owns stays."""
        self._connection.send("DELETE", f"/users/{segment(name)}")

    def add_token(self, name: str, *, user: str | None = None) -> AddedToken:
        """Make another token for yourself or, as an administrator, for `user`."""
        return self._connection.ask(AddedToken, "POST", "/tokens", json={"name": name, "user": user})

    def tokens(self, *, user: str | None = None) -> Listing[Token]:
        """Your tokens, or those of `user`, without their secrets."""
        return Listing(self._get(Page[Token], "/tokens", user=user).items)

    def revoke_token(self, token_id: int) -> None:
        """End a token, with the logins and streams that it began."""
        self._connection.send("DELETE", f"/tokens/{token_id}")

    def audit_log(self, *, user: str | None = None, limit: int | None = None) -> Listing[AuditEntry]:
        """Who deleted, cancelled, published or granted what, the newest first."""
        return self._list(AuditLog, "/audit", limit, user=user)

    def trash(self, *, owner: str | None = None, limit: int | None = None) -> Listing[TrashEntry]:
        """What has been deleted in the last seven days, the latest first."""
        return self._list(TrashPage, "/trash", limit, owner=owner)

    def restore(self, entry_id: int) -> TrashEntry:
        """Bring an entry of the trash back. Runs that had not finished are paused."""
        return self._connection.ask(TrashEntry, "POST", f"/trash/{entry_id}/restore")

    def empty_trash(self, entry_id: int | None = None, *, owner: str | None = None) -> None:
        """Delete one entry for good, or all: your own or, as an administrator, everyone's or `owner`'s."""
        path = "/trash" if entry_id is None else f"/trash/{entry_id}"
        self._connection.send("DELETE", path, params={"owner": owner}, timeout=None)
