"""Which stores a receipt covers, and what it takes on the owner's word.

A receipt for a stores file has a row for each store. Any other says both only in its list of checks.
"""

from unghost.ledger.chain import Event
from unghost.ledger.receipts import Check, Statement

HOME = "home"


def telling(checks: tuple[Check, ...]) -> tuple[Check, ...]:
    """Keep the checks that the functions below read."""
    return tuple(check for check in checks if _is_declaration(check) or _is_of_a_store(check))


def covered(statement: Statement, event: Event) -> tuple[str, ...]:
    if statement.stores:
        return tuple(row.name for row in statement.stores)
    if event is Event.INTENT:
        return (HOME,)
    return tuple(dict.fromkeys(check.copy for check in statement.checked if _is_of_a_store(check)))


def declared(statement: Statement) -> tuple[str, ...]:
    """List the declarations that no store's row repeats."""
    in_rows = {f"backups of {row.name}" for row in statement.stores if row.declared}
    claims = (check for check in statement.checked if _is_declaration(check) and check.copy not in in_rows)
    return tuple(dict.fromkeys(f"{check.copy}: {check.result}" for check in claims))


def _is_of_a_store(check: Check) -> bool:
    """Whether a check names a guarded store. A guard says of each store whether it was purged, also if it was not."""
    return check.how.startswith("purge")


def _is_declaration(check: Check) -> bool:
    """Whether a check rests on the owner's word.

    Besides a guard's, the home has its own: a key server's snapshots, and key mirrors that are gone.
    """
    by_the_home = check.how == "not read" and "declared" in check.result and check.result != "not declared"
    return by_the_home or check.how == "declared, not observed"
