"""The policy as a cluster keeps it: the text of an unghost.toml, in the database."""

import logging
from collections.abc import Callable
from dataclasses import replace

from unghost.errors import InvalidInput
from unghost.rules.policy import Policy
from unghost.store.aging.policy_file import parsed
from unghost.store.engines.protocol import Engine


class PolicyRow:
    def __init__(self, engine: Engine, edition: Callable[[], str]) -> None:
        self._engine, self._edition = engine, edition
        self._seen = edition()
        self.policy = self._load()  # A new object each time the text changes.

    def follow(self) -> None:
        if (edition := self._edition()) != self._seen:
            try:
                self.policy = self._load()
            except InvalidInput as error:
                self.policy = replace(self.policy)
                logging.getLogger("unghost").warning("%s The earlier policy holds, but no sweep runs.", error)
            self._seen = edition

    def require_sound(self) -> None:
        if (policy := self._load()) != self.policy:
            self.policy = policy

    def _load(self) -> Policy:
        (text,) = self._engine.one("SELECT text FROM policy") or ("",)
        return parsed(text.encode, "The policy in the database")
