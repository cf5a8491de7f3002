"""The policy as a home keeps it, in unghost.toml."""

import tomllib
from pathlib import Path

from unghost import documents
from unghost.errors import InvalidInput
from unghost.rules.policy import Policy, parse_policy

FILE = "unghost.toml"


class PolicyFile:
    def __init__(self, home: Path) -> None:
        self._path = home / FILE
        self.policy = self._load()

    def _load(self) -> Policy:
        try:
            return parse_policy(tomllib.loads(documents.decode(self._path.read_bytes())))
        except FileNotFoundError:
            return Policy()
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"{self._path}: {error}") from None
