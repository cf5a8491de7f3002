"""Opening a request again because its records are back."""

from collections.abc import Callable
from typing import NamedTuple

from unghost.errors import BackendError, InvalidInput
from unghost.guard import case_store, restores
from unghost.guard.case_store import CaseStore, Phase, discover
from unghost.guard.client import BackendClient
from unghost.guard.protocol import Name
from unghost.guard.requests import Request
from unghost.guard.restores import Finding
from unghost.guard.selection import add_to_case, select
from unghost.guard.witness import is_ghost_of
from unghost.ledger.chain import Operation
from unghost.wording import counted


class Watch(NamedTuple):
    """What a look at one store showed."""

    back: int = 0
    new: int = 0
    problem: str = ""


def watch(store: CaseStore, client: BackendClient, now: Callable[[], float], *, erase: bool) -> Watch:
    """Put the records that are back into their cases. They are forgotten again only with `erase`."""
    tag, kept = store.port.read(lambda home: (restores.tagger(home), restores.everything(home)))
    try:
        found = restores.find(client, tag, kept)
        back = 0
        for transaction, finding in found.items():
            if finding.back:
                with store.locked(client, finding.back):
                    back += _reopen(store, client, transaction, finding, now(), erase)
    except (BackendError, InvalidInput) as error:
        return Watch(problem=str(error))
    return Watch(back, sum(finding.new for finding in found.values()))


def _reopen(
    store: CaseStore, client: BackendClient, transaction: str, finding: Finding, now: float, erase: bool
) -> int:
    items = store.items(client, {*finding.back, *finding.back.values()})
    # A record that is held, or whose first forget has not gone through, has never been away.
    busy = {item.name for item in items if item.quarantined}
    back = [name for name, record in finding.back.items() if name not in busy and record not in busy]
    witnesses = store.witnesses(client, [item for item in items if item.returned and transaction in item.cases])

    def is_known(name: Name) -> bool:
        known = [witnesses[item.id] for item in items if item.name == name and item.id in witnesses]
        return bool(known) and any(is_ghost_of(witness, client.read(name)) for witness in known)

    if not (names := [name for name in back if erase or not is_known(name)]):
        return len(back)
    request = Request(Operation.FORGET_KEY, keys=tuple(key for _, key in names))
    selection = select(store, client, discover(store, client), names, request, now)
    selection.items = [item for item in selection.items if item.id in selection.witnesses]
    for item in selection.items:
        item.returned, item.within = True, finding.back[item.name] if finding.back[item.name] != item.name else None
        item.phase = Phase.FORGET if erase else Phase.RELEASED
    with store.port.locked(under_key_locks=True) as home, home.transaction():
        if selection.items and (case := case_store.any_case_file(home, transaction)):
            rows = [row for row in case.rows if row.client == client.identity]
            for row in rows or [row for row in case.rows if row.name == client.name]:
                row.client, row.restored = client.identity, True
                if finding.alike:
                    row.doubt = (
                        f"{row.name} has {counted(finding.alike, 'record')} with an erased name and other content,"
                        " which may be an earlier version (ask again to forget that too)"
                    )
            add_to_case(home, home.intent(case.intent), case, selection, "")
            home.reopen_case(case.intent)
            case_store.put_cases(home, [case])
    return len(back)
