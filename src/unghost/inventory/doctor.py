"""What a request can reach at best in each store, and why."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from unghost.errors import BackendError, InvalidInput
from unghost.guard.case_store import CaseStore
from unghost.guard.client import BackendClient
from unghost.guard.protocol import PartialPurge, Refused
from unghost.guard.surroundings import Surroundings
from unghost.inventory.file import Listed
from unghost.rules.vocabulary import Status
from unghost.store.records import Finding
from unghost.wording import counted, span


class _Remark(NamedTuple):
    text: str
    best: Status = Status.ERASED
    is_fault: bool = False  # Something is wrong, and a request would wait for it or miss data.
    is_waivable: bool = True  # By the entry's standing reason.


def unreachable(listed: Listed, why: str) -> Finding:
    return Finding(listed.entry.name, False, why, best=Status.QUARANTINED)


def examine(store: CaseStore, client: BackendClient, listed: Listed) -> Finding:
    try:
        around = Surroundings(store, client)
        remarks = [*_places(around, listed), *_nodes(around), *_purge(client), *_backups(client, listed)]
    except BackendError as error:
        return unreachable(listed, str(error))
    except InvalidInput as error:
        return unreachable(listed, f"{listed.at('field')}: {error}")
    best = min((each.best for each in remarks), key=list(Status).index)
    texts = [each.text for each in remarks]
    if best is Status.UNVERIFIED and all(each.is_waivable for each in remarks):
        best = Status.WAIVED if listed.entry.waiver else best
        texts.append(
            "Its standing reason closes each case." if listed.entry.waiver else "`unghost waive` can close each case."
        )
    ok = not any(each.is_fault for each in remarks)
    return Finding(listed.entry.name, ok, " ".join(texts), advice=ok and best is not Status.ERASED, best=best)


def _places(around: Surroundings, listed: Listed) -> Iterator[_Remark]:
    """Count the records that the entry would find for somebody. If it would find none, it is probably mistyped."""
    client, entry = around.client, listed.entry
    names = client.names("keys", ()) if client.has("keys") else []
    if entry.by_subject and around.names_nobody:
        yield _Remark(f"{listed.at('field')}: No record has this field.", Status.UNVERIFIED, True, False)
    elif entry.by_subject and client.has("subjects"):
        owners = client.listed("subjects")
        nobodys = f", and {counted(owners.count([]), 'record')} of nobody" if [] in owners else ""
        yield _Remark(f"It has {counted(len({each for own in owners for each in own}), 'person', 'people')}{nobodys}.")
    else:
        yield _Remark(f"It has {counted(len(names), 'record')}.")
    fitting = set()
    for setting, template in (
        *(("keys", each) for each in entry.keys),
        *(("namespace", each) for each in entry.namespaces),
    ):
        pieces = template.expression()
        if setting == "keys":
            pattern = re.compile(".*".join(pieces), re.DOTALL)
            found = {name for name in names if pattern.fullmatch(client.flat_key(name))}
        else:
            pattern = re.compile("\0".join(pieces).replace(".+", "[^\0]+") + "\0")
            found = {name for name in names if pattern.match("\0".join(name[0]) + "\0")}
        if names and not found:
            yield _Remark(f"{listed.at(setting)}: No record fits this, for any id.", Status.ABSENT, is_fault=True)
        fitting |= found
    if fitting and not entry.by_subject and len(fitting) < len(names):
        yield _Remark(f"{len(names) - len(fitting):,} of them fit no pattern, so no request forgets them.")


def _nodes(around: Surroundings) -> Iterator[_Remark]:
    client = around.client
    for replica in around.nodes.replicas:
        if replica.read is None:
            yield _Remark(f"{client.label(replica)} does not answer.", Status.QUARANTINED, is_fault=True)
        elif replica.files is None:
            yield _Remark(f"The files of {client.label(replica)} cannot be read from here.", Status.UNVERIFIED)
    if (files := client.files()) is None:
        yield _Remark("Its files cannot be read from here.", Status.UNVERIFIED)
    elif not any(isinstance(each, Path) or each for each in files):
        yield _Remark("It keeps no files, so no scan can see a value go.", Status.UNVERIFIED)
    if tables := client.listed("obstacles") if client.has("obstacles") and client.has("meet", "other") else []:
        yield _Remark(
            f"Rows of {', '.join(tables)} can stop a delete. Give each table an entry, or name it in ?cascade=."
        )
    for doubt in client.listed("doubts", "", (), "") if client.has("check_purge") and client.has("doubts") else ():
        yield _Remark(f"{doubt[0].upper()}{doubt[1:]}.", Status.UNVERIFIED)


def _purge(client: BackendClient) -> Iterator[_Remark]:
    if not client.has("purge"):
        yield _Remark("Its back end has no purge.", Status.UNVERIFIED)
        return
    try:
        answer = client.ask("check_purge") if client.has("check_purge") else None
    except Refused as error:
        yield _Remark(str(error), Status.QUARANTINED, is_fault=True)
    except BackendError as error:
        yield _Remark(str(error), Status.UNVERIFIED if client.files() is None else Status.GHOST, True, False)
    else:
        if isinstance(answer, PartialPurge):
            yield _Remark(f"A purge does only part: {answer.left}.", Status.UNVERIFIED)


def _backups(client: BackendClient, listed: Listed) -> Iterator[_Remark]:
    from unghost.scan.scanner import scan

    entry = listed.entry
    if entry.backups is None:
        yield _Remark("Nothing says whether it has backups. Declare them with 'backups'.", Status.UNVERIFIED)
    elif entry.backups:
        scanned = scan(entry.backups, ["a text that only makes the scan read every file"])
        yield _Remark(
            f"Its backups are {counted(scanned.files, 'file')}. One that has the person must be replaced first."
        )
        unread = [each.reason for each in scanned.skipped] + ["It looks encrypted."] * scanned.opaque
        if unread:
            yield _Remark(f"{len(unread):,} of them cannot be scanned. {unread[0]}", Status.UNVERIFIED)
    elif not entry.kept_for:
        yield _Remark("It is declared to have no backups.")
    if entry.kept_for:
        yield _Remark(f"A case closes {span(entry.kept_for)} after the store is clean, when its backups have aged out.")
