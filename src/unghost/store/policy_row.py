"""The policy as a cluster keeps it: the text of an unghost.toml, in the database."""

from collections.abc import Callable

from unghost.rules.policy import Policy
from unghost.store.engines.protocol import Engine
from unghost.store.policy_source import parsed, reloaded


class PolicyRow:
    def __init__(self, engine: Engine, edition: Callable[[], str]) -> None:
        self._engine, self._edition = engine, edition
        self._seen = edition()
        self.policy = self._load()  # A new object each time the text changes.

    def follow(self) -> None:
        if (edition := self._edition()) != self._seen:
            self.policy = reloaded(self._load, self.policy)
            self._seen = edition

    def require_sound(self) -> None:
        if (policy := self._load()) != self.policy:
            self.policy = policy

    def _load(self) -> Policy:
        (text,) = self._engine.one("SELECT text FROM policy") or ("",)
        return parsed(text.encode, "The policy in the database")
