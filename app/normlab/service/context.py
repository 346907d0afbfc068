"""The parts that every process of the service is made of."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

from sqlalchemy.exc import DBAPIError

from normlab.errors import CannotStart
from normlab.service.caller import Caller
from normlab.service.data_folder import make_private
from normlab.service.queue.reconciler import Reconciler
from normlab.service.store.database import Database, describe_outage
from normlab.service.store.files import Storage
from normlab.settings import Settings


@dataclass(frozen=True)
class Service:
    settings: Settings
    database: Database
    storage: Storage
    reconciler: Reconciler
    caller: Caller = field(default_factory=Caller)
    """On whose behalf it acts. Each request gets a copy with its own."""

    @classmethod
    def open(cls, settings: Settings) -> Self:
        make_private(settings)
        settings.scratch_dir.mkdir(exist_ok=True)
        database, storage = Database.from_settings(settings), Storage.from_settings(settings)
        return cls(settings, database, storage, Reconciler(settings, database, storage))


@contextmanager
def starting() -> Iterator[None]:
    """Turn an unusable database or folder into one line for whoever started the process."""
    try:
        yield
    except DBAPIError as error:
        raise CannotStart(f"Cannot use the database: {describe_outage(error)}") from None
    except OSError as error:
        raise CannotStart(f"Cannot use the data folder or the storage: {error}") from None
