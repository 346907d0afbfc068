"""Who is asking. A route grants itself to a role, and a use case checks whose thing it is about to change."""

from dataclasses import dataclass
from typing import get_args

from sqlalchemy.orm import Session

from normlab.errors import Forbidden
from normlab.schema.tags import ADMIN
from normlab.schema.team import Role
from normlab.service.store.tables import AuditEntry, Owned


@dataclass(frozen=True)
class Caller:
    name: str = ADMIN
    role: Role = "admin"
    token_id: int | None = None
    """Of the account's token that let them in, directly or through a login."""
    login: str | None = None
    """The digest of the dashboard's login that let them in."""
    attempt: tuple[int, int] | None = None
    """Set if a script is asking: its run's id and attempt. It may do nothing beyond that run."""

    def is_at_least(self, role: Role) -> bool:
        return get_args(Role).index(self.role) >= get_args(Role).index(role)

    def may_change(self, owner: str) -> bool:
        return self.role == "admin" or (self.role == "member" and owner == self.name)

    def require_own(self, row: Owned, subject: str) -> None:
        if not self.may_change(row.owner):
            raise Forbidden(f"{subject} belongs to {row.owner}. Only they or an administrator can do that.")

    def own_key(self, idempotency_key: str | None) -> str | None:
        """Two people may think of the same key. No header can hold a line break."""
        is_as_sent = idempotency_key is None or self.name == ADMIN
        return idempotency_key if is_as_sent else f"{self.name}\n{idempotency_key}"

    def audit(self, session: Session, action: str, subject: str, detail: str = "") -> None:
        """In the transaction that does it, so that the log has all that happened and nothing else."""
        session.add(AuditEntry(user=self.name, action=action, subject=subject, detail=detail))
