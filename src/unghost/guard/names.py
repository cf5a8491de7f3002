"""Names as traces: a record's own, and the namespace or subject that a request asked for.

A witness knows only the value that a record had at its forget. The name also finds its earlier versions, and records
that were deleted before the guard came. It is kept nowhere but in the sealed item, which goes when its case closes.
"""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from unghost.errors import BackendError, InvalidInput
from unghost.guard.case_store import Item
from unghost.guard.client import NOTHING, BackendClient
from unghost.guard.inspection import Found, Inspection
from unghost.guard.protocol import Named
from unghost.rules.verdict import Places
from unghost.rules.vocabulary import Scope
from unghost.scan.model import RecordName, Token

Spelling = Token | RecordName

_NAME_SHARED = "a record that stays, or the store itself, uses the same name"
_NAME_CUT = "its files may have the name, or only the start of a longer one"
_NAME_REUSED = "a new record has the name, so a recent backup cannot be told from an old one that was packed again"


class Sought(NamedTuple):
    named: Named
    spellings: tuple[Spelling, ...]
    beside: bool = False  # It is the record that bears a namespace's own name, which a forget leaves if it is live.
    identifier: bool = False  # It is one of a person's ids or texts, which may stand anywhere in the files.

    @property
    def exact(self) -> bool:
        """Whether the back end can tell this name in a record's place from a mention of it."""
        return any(isinstance(spelling, RecordName) for spelling in self.spellings)


def named_by(item: Item) -> Named | None:
    if item.name != NOTHING:
        namespace, key = item.within or item.name
        return Named(key, namespace, "")
    if not item.asked:
        return None
    namespace, subject = json.loads(item.asked[0])
    return Named("", tuple(namespace), subject)


def sought_for(client: BackendClient, item: Item) -> list[Sought]:
    """List the names that a scan should look for on this item's behalf."""
    if item.scope is not Scope.ERASURE or not (named := named_by(item)):
        return []
    if item.places is None:
        return _sought_at(client, named)
    found = [each for place in item.places for each in _sought_at(client, place)]
    tokens = tuple(filter(_searchable, (Token((text,)) for text in item.identifiers)))
    return [*found, Sought(named, tokens, identifier=True)] if tokens else found


def _sought_at(client: BackendClient, named: Named) -> list[Sought]:
    found = [Sought(named, _spellings(client, named))]
    if not named.key and named.namespace:
        namesake = Named(named.namespace[-1], named.namespace[:-1], "")
        beside = Sought(namesake, _spellings(client, namesake), beside=True)
        # A word alone could be anybody's, so in the root only an exact spelling will do.
        if beside.exact or not namesake.namespace:
            beside = beside._replace(spellings=tuple(s for s in beside.spellings if isinstance(s, RecordName)))
        found.append(beside)
    return found


def _searchable(spelling: Spelling) -> bool:
    from unghost.scan.scanner import searchable  # It loads NumPy, which a store alone does not need.

    return searchable(spelling)


def _spellings(client: BackendClient, named: Named) -> tuple[Spelling, ...]:
    if len(named.pieces) > 1:
        return tuple(filter(_searchable, [Token((named.key,), below=named.key != named.pieces[-1])]))
    given = None
    with suppress(InvalidInput):  # It has no spelling for a name that it would refuse.
        if named.pieces:
            labels, key = client.name_of(named.key, ())
            named = Named(key, labels, "")
        given = client.ask("tokens", *named[:3]) if client.has("tokens", "subject") else None
    if given is None:
        last = named.key or named.subject
        given = [Token((*named.namespace, last)) if last else Token(named.namespace, below=True)]
    if not isinstance(given, list | tuple) or not all(isinstance(each, Spelling) for each in given):
        raise BackendError(f"{client.name} gave tokens that are not a list of Token.")
    return tuple(filter(_searchable, given))


def is_in_use(client: BackendClient, named: Named) -> bool:
    """Whether a read returns a record with this name, in this namespace or of this subject."""
    with suppress(BackendError, InvalidInput):  # What cannot be asked excuses nothing.
        is_one = named.key and not named.pieces
        names = [client.name_of(named.key, named.namespace)] if is_one else client.listing(named)
        return any(client.read(name) is not None for name in names)
    return False


def doubts(client: BackendClient, item: Item) -> Places:
    """Ask the back end what may remain of this record, namespace or subject that no scan would know for theirs."""
    if not (client.has("doubts", "subject") and (named := named_by(item))):
        return ()
    try:
        asked = [named] if item.places is None else [place for place in item.places if len(place.pieces) < 2] or [named]
        return tuple(dict.fromkeys(str(doubt) for each in asked for doubt in client.listed("doubts", *each[:3])))
    except (BackendError, InvalidInput):
        return (f"{client.label()} did not say what may remain",)


# What the finds of a name mean.


class NameCheck(NamedTuple):
    """What a scan showed of one item's names, once the finds that a live record explains are set aside."""

    residue: Places = ()
    in_backups: Places = ()
    seen: bool = False  # A spelling that is its alone was in the nodes' files before any purge.
    certain: bool = False  # Some of the residue cannot be one of the store's own words.
    taken: bool = False  # A new record has the name, so the nodes' files say nothing.
    unsearched: str = ""  # Why earlier versions and deleted records may be there although nothing was found.


def note_sightings(item: Item, sought: list[Sought], scan: Inspection) -> None:
    for spelling in (spelling for each in sought for spelling in each.spellings):
        if finds := scan.residue.get(spelling):
            known = _fingerprint(spelling)
            item.names_seen[known] = item.names_seen.get(known, False) or any(found.whole for found in finds)


def check(
    client: BackendClient, item: Item, sought: list[Sought], scan: Inspection, *, rewritten: bool = False
) -> NameCheck:
    """Weigh the finds of an item's names, and note its backups on it.

    `rewritten` says that another trace shows the purge to have rewritten the files.
    """
    residue: list[Found] = []
    in_backups: list[Found] = []
    seen = certain = taken = False
    why = ""
    for each in sought:
        if _is_taken(client, item, each, scan):
            taken |= not each.beside
            older, newer = ([], []) if each.beside else _by_age(item, each, scan)
            in_backups += older
            why = _NAME_REUSED if newer else why
            continue
        for spelling in each.spellings:
            on_nodes, copied = scan.residue.get(spelling, ()), scan.in_backups.get(spelling, ())
            # Such a spelling is a mention or the store's own word if it outlasts a purge that is shown to work.
            loose = isinstance(spelling, Token) and not each.identifier and (each.exact or _is_plain_word(each.named))
            excused = scan.excused(spelling)
            if loose and item.purged and (each.exact or rewritten):
                excused |= {grade for found in on_nodes for grade in (False, found.whole)}
            residue += (own := [found for found in on_nodes if found.whole not in excused])
            in_backups += [found for found in copied if found.whole not in excused]
            seen |= item.names_seen.get(_fingerprint(spelling)) not in (None, *excused)
            certain |= bool(own) and not loose
            if (
                True in excused
                and not (each.beside or each.identifier)
                and _may_hide_a_record(item, each, spelling, scan)
            ):
                why = _NAME_SHARED
            if spelling in scan.doubtful and not (item.purged or item.matched or item.is_beside_records or each.beside):
                why = why or _NAME_CUT
    # Once the name is in use again, only this tells these files from newer backups if they are copied.
    item.in_backups |= {mark for found in in_backups if (mark := scan.files.mark(found.file))}
    why = _why_unsearched(client, item, sought[0], scan, why) if sought else ""
    return NameCheck(_places(residue), _places(in_backups), seen, certain, taken, why)


def _is_taken(client: BackendClient, item: Item, sought: Sought, scan: Inspection) -> bool:
    """Whether a record that this forget leaves has the name now, so that the files rightly have it."""
    if item.quarantined and not (sought.beside or item.rewritten):
        return False
    found = any(each in scan.residue or each in scan.in_backups for each in sought.spellings)
    places = item.places or () if sought.identifier else [sought.named]
    return (found or sought.beside) and any(is_in_use(client, place) for place in places)


def _by_age(item: Item, sought: Sought, scan: Inspection) -> tuple[list[Found], list[Found]]:
    """Split the finds in backups into those that a newer record of this name cannot explain, and those that it may."""
    limit = (item.purged_at or item.opened_at) if item.purged else math.inf
    finds = [found for each in sought.spellings for found in scan.in_backups.get(each, ())]
    older = [found for found in finds if scan.files.is_old(found.file, limit, item.in_backups)]
    return older, [found for found in finds if found not in older]


def _may_hide_a_record(item: Item, sought: Sought, spelling: Spelling, scan: Inspection) -> bool:
    """Whether finds that were set aside as mentions could be an earlier version or a deleted record.

    A back end knows a record's place only in its own formats, and a backup may be an export in any other.
    """
    copied, on_nodes = scan.in_backups.get(spelling, ()), scan.residue.get(spelling, ())
    if sought.exact:
        return any(found.whole for found in (*copied, *(() if spelling in scan.shared else on_nodes)))
    return bool(copied) or not item.purged or spelling not in scan.shared


def _why_unsearched(client: BackendClient, item: Item, sought: Sought, scan: Inspection, ambiguity: str) -> str:
    if scan.unreadable and not item.searched:
        return "its files cannot be read from here"
    if scan.opaque and not item.matched:
        return "one of its files looks encrypted"
    if ambiguity:
        return ambiguity
    if item.purged and not scan.has_backups:
        return ""  # The purge took all that was deleted, whatever its name.
    if not sought.spellings:
        return "the name is too short to look for"
    if not (item.matched or sought.exact) and (sought.named.key or sought.named.subject).isdigit():
        return "the name is a number, which files need not keep as text"
    is_hidden = client.hides_ids == "all" or (client.hides_ids == "deleted" and not item.purged)
    if is_hidden and not (item.matched or item.is_beside_records):
        return "its files need not keep the id apart from what follows it"
    is_blind = item.matched and not (item.names_seen or item.by_name or sought.exact)
    return "its files do not show the record's name" if is_blind else ""


def _is_plain_word(named: Named) -> bool:
    """Whether this is a key or a namespace that could as well be the name of a table, a column or a field."""
    words = (*named.namespace, named.key) if named.key else named.namespace
    return len(words) == 1 and words[0].replace("_", "").isalpha()


def _fingerprint(spelling: Spelling) -> str:
    return ascii((spelling.parts, spelling.below) if isinstance(spelling, Token) else (spelling.start, spelling.name))


def _places(finds: Iterable[Found]) -> Places:
    return tuple(sorted({found.place for found in finds}))
