"""Running a back end's purge, unless it would destroy what a legal hold keeps or miss a node."""

from unghost.errors import BackendError
from unghost.guard import holds
from unghost.guard.case_store import Casebook
from unghost.guard.client import Site
from unghost.guard.sights import discover
from unghost.guard.state import Item


def purge(book: Casebook, site: Site) -> str:
    """One purge for every released item. Returns why it did not run, if it did not."""
    with book.locked(site, None):  # No guarded call touches the store while its files are rewritten.
        items = book.items(site)
        holds.review(book, site, items, thorough=True)
        ready = [item for item in items if item.matched and not (item.quarantined or item.held)]
        # A purge takes all that was deleted, so it cannot spare one record's remains.
        blocked = any(item.held and not (item.held.in_place or item.purged) for item in items)
        put_off = [item for item in items if item.held or (blocked and item.matched)]
        for item in put_off:
            item.purge_owed = True
        book.save(site, put_off)
        if not ready:
            return ""
        if blocked:
            return "A legal hold keeps the remains of another record, which it would destroy."
        if not site.has("purge"):
            return f"{site.name} has no purge."
        if down := [site.label(replica) for replica in discover(book, site).replicas if replica.read is None]:
            return f"{down[0]} cannot be reached."
        return _purge(book, site, ready)


def _purge(book: Casebook, site: Site, ready: list[Item]) -> str:
    refusal = ""
    book.require_locks()
    try:
        site.ask("purge")
    except BackendError as error:
        refusal = str(error)
    for item in ready:  # It was asked for once, so a failure does not make every sweep lock the store again.
        item.purged, item.purge_owed = item.purged or not refusal, False
    book.save(site, ready)
    return refusal
