"""Forgetting in a foreign store what has moved in from it. By default nothing goes of which the home has no copy."""

from dataclasses import dataclass, field

import msgspec

from unghost.guard.client import NOTHING
from unghost.guard.migration import Entry, OpenCases, Source
from unghost.guard.protocol import Name
from unghost.guard.requests import Request
from unghost.guard.workflow import Casework, receipt_of
from unghost.ledger.chain import Operation
from unghost.ledger.receipts import Receipt
from unghost.store import admission, read
from unghost.store.home import Home
from unghost.store.storage import Sides


@dataclass
class Survey:
    """The source's names, by what the home has of them."""

    copied: set[Name] = field(default_factory=set)
    dead: set[Name] = field(default_factory=set)  # Expired, or forgotten in the home.
    uncopied: set[Name] = field(default_factory=set)  # The home lacks the record, or has another value.
    nameless: int = 0  # Records that no forget can name.
    remnants: set[Name] = field(default_factory=set)  # Listed, but no record: history, messages, lone vectors.
    unfinished: set[Name] = field(default_factory=set)  # No longer listed, with a case still open.

    def doomed(self, everything: bool) -> set[Name]:
        certain = (self.copied | self.dead | self.unfinished) - self.uncopied
        # A remnant may belong to a record that stays.
        return certain | self.uncopied | self.remnants if everything or not self.uncopied else certain


def survey(home: Home, source: Source) -> Survey:
    site, found = source.site, Survey()
    # Listed first, so that a record which is written meanwhile is never taken for a remnant.
    # Nor is one that `entries` passes over: a store that lists by prefix can give names outside the namespace.
    listed = set(filter(source.covers, site.names("keys", source.only)))
    with home.exclusive() as sides:
        cases = OpenCases(sides, site)
        for entry in source.entries():
            if entry.name is None or entry.name == NOTHING:
                found.nameless += 1
            else:
                _group(sides, found, entry).add(site.name_of(entry.name[1], entry.name[0]))
    records = found.copied | found.dead | found.uncopied
    found.remnants = listed - records - {NOTHING}
    found.unfinished = {name for name in cases.names - listed - records - {NOTHING} if source.covers(name)}
    return found


def _group(sides: Sides, found: Survey, entry: Entry) -> set[Name]:
    if (draft := entry.draft) is None:
        return found.uncopied if entry.problem else found.dead
    held = read.find(sides, draft.key, draft.namespace)
    if held and _canonical(held.payload.value) == _canonical(draft.value):
        return found.copied
    expired = draft.expires_at is not None and draft.expires_at <= sides.clock()
    return found.dead if expired or not admission.never_forgotten(sides, [draft]) else found.uncopied


def _canonical(value: bytes) -> bytes:
    """Some stores give a value's fields in another order each time."""
    return msgspec.json.encode(msgspec.json.decode(value), order="sorted")


class Clearance(Casework):
    def clear(self, doomed: set[Name], max_wait: float) -> Receipt:
        """One case, one purge and one receipt, over any number of namespaces."""
        [site], names = self._sites, sorted(doomed) or [NOTHING]
        request = Request(Operation.FORGET_KEY, keys=tuple(key for _, key in names))
        with self.book.locked(site, names):
            intent = self._open(request, self._select(request, {site: names}))
        return receipt_of(lambda: self._see_through(intent, max_wait, purge=True))
