"""Deleting rows together with their files: on a full disk too, and while a worker still writes to them."""

from collections.abc import Callable, Collection

from sqlalchemy.orm import Session

from normlab.service.context import Service
from normlab.service.store import discards


def delete_with_files(service: Service, delete_rows: Callable[[Session], Collection[str]]) -> None:
    """`delete_rows` returns the rows' folders, and may be called again."""

    def change(session: Session) -> Collection[str]:
        folders = delete_rows(session)
        # By then any worker has noticed, or is dead.
        discards.add(session, folders, 2 * service.settings.lease_seconds)
        return folders

    discards.remove_early(service.storage, service.database.write_even_if_full(change))
    if reserve := service.database.reserve:
        reserve.refill()
