"""Random records in a scratch namespace, for seeing what a store does with a delete."""

import os
from dataclasses import dataclass
from typing import Any

from unghost.guard.client import Site
from unghost.guard.protocol import Name, Namespace

PREFIX = "unghost-probe"


@dataclass(frozen=True)
class Canary:
    name: Name
    text: str
    value: Any


def scratch_namespace() -> Namespace:
    return PREFIX, os.urandom(8).hex()


def make(site: Site, namespace: Namespace, count: int) -> list[Canary]:
    """Short, quoted, non-ASCII and long ones in turn, since each hides from a byte search in its own way."""
    canaries = []
    for number in range(count):
        text, key = _text(number % 4), f"canary-{number}"
        name = site.name_of(key, namespace) if site.has_namespaces else site.name_of("-".join((*namespace, key)), ())
        canaries.append(Canary(name, text, site.ask("canary", text) if site.has("canary") else text))
    return canaries


def _text(kind: int) -> str:
    one, two = os.urandom(8).hex(), os.urandom(8).hex()
    long = " ".join(os.urandom(4).hex() for _ in range(560))
    return (f"{one}{two}", f'{one} "said" \\ {two}', f"{one} Grüße 東京 {two}", long)[kind]
