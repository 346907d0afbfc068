"""One poll of the database for all of a process's event streams, which sleep until they have news."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field

from fastapi import Request

from normlab.service.accounts import still_admitted
from normlab.service.caller import Caller
from normlab.service.news import Topic, read_states
from normlab.service.store.database import OUTAGES, Database
from normlab.web.access import caller_of

logger = logging.getLogger(__name__)

# A poll's cost grows with its listeners, so from a few hundred on it comes half as often.
POLL_SECONDS, CROWD, CROWDED_POLL_SECONDS = 0.25, 300, 0.5
_UNKNOWN = object()


@dataclass(eq=False)
class _Listener:
    topic: Topic
    caller: Caller | None
    state: object = _UNKNOWN
    is_dismissed: bool = False
    woken: asyncio.Event = field(default_factory=asyncio.Event)

    def tell(self, state: object) -> None:
        if state != self.state:
            self.state = state
            self.woken.set()

    def dismiss(self) -> None:
        self.is_dismissed = True
        self.woken.set()


class Watcher:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._listeners: set[_Listener] = set()
        self._polling: asyncio.Task[None] | None = None
        self._is_closed = False

    async def follow(self, topic: Topic, caller: Caller | None) -> AsyncGenerator[object]:
        """The topic's state at the next poll, and after each change. A slow reader gets the latest.

        It ends when the caller is no longer let in, the server stops, or the database cannot be read.
        """
        listener = _Listener(topic, caller, is_dismissed=self._is_closed)
        self._listeners.add(listener)
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._poll())
        try:
            while not listener.is_dismissed:
                await listener.woken.wait()
                listener.woken.clear()
                if not listener.is_dismissed:
                    yield listener.state
        finally:
            self._listeners.discard(listener)

    def close(self) -> None:
        self._is_closed = True
        self._dismiss_all()

    async def _poll(self) -> None:
        while listeners := list(self._listeners):
            try:
                # On a thread that no request can take.
                states, valid = await asyncio.to_thread(self._read, listeners)
            except Exception as error:
                if not isinstance(error, OUTAGES):
                    logger.exception("Cannot read what the event streams follow")
                self._dismiss_all()  # Each connects again, from the last event that it really got.
                continue
            for listener in listeners:
                if listener.caller is None or listener.caller in valid:
                    listener.tell(states[listener.topic])
                else:
                    listener.dismiss()
            await asyncio.sleep(POLL_SECONDS if len(listeners) < CROWD else CROWDED_POLL_SECONDS)

    def _read(self, listeners: list[_Listener]) -> tuple[dict[Topic, object], set[Caller]]:
        callers = {listener.caller for listener in listeners if listener.caller is not None}
        with self._database.reading() as session:
            valid = still_admitted(session, callers)
            return read_states(session, {listener.topic for listener in listeners}), valid

    def _dismiss_all(self) -> None:
        while self._listeners:
            self._listeners.pop().dismiss()


def following(topic: Topic, request: Request) -> aclosing[AsyncGenerator[object]]:
    watcher: Watcher = request.app.state.watcher
    return aclosing(watcher.follow(topic, caller_of(request)))
