"""ADK's runner reads a session once for each run, and appends to that object. So the object stands for the run."""

import weakref
from contextvars import ContextVar
from dataclasses import dataclass

from google.adk.sessions import Session

from unghost.extension import Extension, Run
from unghost.integrations.adk.events import Edits


@dataclass(eq=False)
class Reading:
    """The state in which a session was read. What is saved through it may repeat what was there then."""

    run: Run
    mark: int
    epoch: int
    user: tuple[str, str]
    edits: Edits

    def __deepcopy__(self, memo: object) -> "Reading":
        return self  # A copy of a session is as old as the session.


class ReadSession(Session):
    """A session that knows when it was read."""

    _reading: Reading | None = None

    def noting(self, reading: Reading) -> "ReadSession":
        self._reading = reading
        return self

    def reading(self) -> Reading | None:
        return self._reading


# It is weak, so that a task which goes on after its run does not keep the words of a forgotten fact.
_current: "ContextVar[weakref.ref[Reading] | None]" = ContextVar("unghost_adk_run", default=None)


def enter(reading: Reading | None) -> None:
    """Note the run of this task, for calls that ADK makes without its session."""
    _current.set(weakref.ref(reading) if reading else None)


def of_session(home: Extension, session: Session) -> Reading | None:
    reading = session.reading() if isinstance(session, ReadSession) else None
    return reading if reading and home.has_run(reading.run) else None


def of_task(home: Extension, app_name: str, user_id: str) -> Reading | None:
    """Return the reading through which this task last appended, if it is that user's."""
    reading = reference() if (reference := _current.get()) else None
    return reading if reading and reading.user == (app_name, user_id) and home.has_run(reading.run) else None
