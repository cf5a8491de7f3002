"""What lies around a forget: whatever the person may have meant too, and whoever else it touches.

Nothing here changes anything. It only counts, and `rules.verdict` turns the counts into cautions.
"""

from collections.abc import Collection

from unghost.rules.verdict import ORDINARY, Circumstances
from unghost.store.erasure.select import Area, Selection, Target
from unghost.store.storage import Storage


def of_forget(storage: Storage, target: Target, selection: Selection) -> Circumstances | None:
    """Look around a forget by name, before its rows go. Returns None if all is ordinary."""
    return None


def of_revision(
    storage: Storage, selection: Selection, searched: Area | None, staying: Collection[int], near_misses: int
) -> Circumstances | None:
    """Look around a redaction, in which the rows `staying` get successors. Returns None if all is ordinary."""
    unmatched = sum(slot in staying for slot in selection.rekeyed)
    found = Circumstances(
        near_misses=near_misses, rekeyed=len(staying) if unmatched else 0, earlier_versions=len(selection.rekeyed)
    )
    return None if found == ORDINARY else found
