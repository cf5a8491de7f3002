"""All that one forget reaches: what it names, what was derived from that, and what of it a hold keeps."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from unghost.errors import DamagedRecord
from unghost.keyring.slots import Kind
from unghost.ledger.chain import Entry, LoggedKey
from unghost.store import read
from unghost.store.crypto import Row
from unghost.store.erasing import matching
from unghost.store.erasing.matching import Match, Target
from unghost.store.erasing.settling import logged_records, logged_scopes
from unghost.store.erasure import holds, lineage
from unghost.store.names import Namespace
from unghost.store.read import Opened
from unghost.store.sql.tables import ScopeRow, Ties
from unghost.store.storage import Sides


@dataclass(slots=True)
class Removal:
    """The dicts and sets go by slot."""

    targets: Sequence[Target]
    ties: Ties
    rows: dict[int, Row]
    rekeyed: dict[int, Row]
    found: bool
    scopes: dict[int, ScopeRow] = field(default_factory=dict)
    resumes: dict[int, Entry] = field(default_factory=dict)  # By position.
    follows: dict[int, bytes] = field(default_factory=dict)  # The origin of each row that was derived.
    held: set[int] = field(default_factory=set)
    succeeded: set[int] = field(default_factory=set)  # Rows in whose place a new record is written.
    named: dict[int, list[bytes]] = field(default_factory=dict)  # Hold tags, where the target itself is under a hold.

    @property
    def records(self) -> tuple[LoggedKey, ...]:
        keys = [*logged_records(self.rows.values()), *(k for entry in self.resumes.values() for k in entry.records)]
        return tuple({key.id: key for key in keys}.values())

    @property
    def scope_keys(self) -> tuple[LoggedKey, ...]:
        keys = [*logged_scopes(self.scopes.values()), *(k for entry in self.resumes.values() for k in entry.scopes)]
        return tuple(dict.fromkeys(keys))


def gather(sides: Sides, targets: Sequence[Target], rows: Sequence[Row] = (), rekeyed: Sequence[Row] = ()) -> Removal:
    """It changes nothing. `rows` go besides the targets' own, and `rekeyed` unless they go anyway."""
    ties = sides.tables.ties()
    removal = Removal(targets, ties, {row.slot: row for row in rows}, {}, found=bool(rows))
    matches = [matching.match(sides, target, held_too=ties.waiting) for target in targets]
    for match in matches:
        removal.rows |= {row.slot: row for row in match.rows}
        removal.scopes |= {scope.slot: scope for scope in match.scopes}
        removal.resumes |= {entry.position: entry for entry in match.resumes}
        removal.found |= match.found
    if ties.edges:
        _cascade(sides, removal, [tag for match in matches for tag in match.tags])
    removal.rekeyed = {row.slot: row for row in rekeyed if row.slot not in removal.rows}
    if ties.holds or ties.waiting:
        _hold_back(sides, removal, zip(targets, matches, strict=True))
    return removal


def _cascade(sides: Sides, removal: Removal, tags: list[bytes]) -> None:
    others = [*tags, *(scope.id for scope in removal.scopes.values())]
    for row, origin in lineage.follow(sides, [row.id for row in removal.rows.values()], others):
        removal.rows.setdefault(row.slot, row)
        removal.follows[row.slot] = origin
        removal.found = True


def _hold_back(sides: Sides, removal: Removal, matches: Iterable[tuple[Target, Match]]) -> None:
    keeper = holds.Keeper(sides)
    for target, match in matches:
        if match.found and keeper.matching(tags := holds.tags_of(sides, *target)):
            slots = [*(row.slot for row in match.rows), *(scope.slot for scope in match.scopes)]
            removal.named |= dict.fromkeys(slots, tags)
    slots = [*removal.rows, *removal.rekeyed]
    removal.held = {slot for slot in slots if slot in removal.named or sides.tables.waiting.get(slot)}
    if keeper:
        undecided = sides.tables.whole([slot for slot in slots if slot not in removal.held])
        removal.held |= {row.slot for row in undecided if keeper.keeps(row)}


def opened(sides: Sides, slots: Sequence[int]) -> Iterator[Opened]:
    """Those that can be."""
    for row in sides.tables.whole(slots):
        with suppress(DamagedRecord):
            if row.version and (found := read.open_kept(sides, row)):
                yield found


def namespaces_of(sides: Sides, removal: Removal) -> set[Namespace]:
    """As far as the policy needs to know them. A record that does not open counts as the root's."""
    if not sides.policy.terms_vary:
        return set()
    known = [each.payload.namespace for each in opened(sides, list(removal.rows))]
    named = [target for target in removal.targets if target.kind is not Kind.SUBJECT]
    asked = {target.parents + ((target.name,) if target.kind is Kind.NAMESPACE else ()) for target in named}
    return {*known, *asked} | ({()} if len(known) < len(removal.rows) else set())


def terms_of(sides: Sides, namespaces: Iterable[Namespace]) -> dict[str, Any]:
    """An intent's fields. The ledger keeps no namespace by which to look them up later."""
    if not sides.policy.terms_vary:
        return {"scope": sides.policy.terms().scope}
    scope, owner, deadline = sides.policy.terms(namespaces)
    return {"scope": scope, "owner": owner or "", "deadline": deadline or 0.0}
