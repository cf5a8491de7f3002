"""When a Vault token ends, although it is renewed. `api` is hvac's, for the token's own endpoints."""

import logging
import time
from contextlib import suppress
from typing import Any, NamedTuple

from unghost import times
from unghost.keyring.paged.store import Remark
from unghost.wording import span

CHECK = "key token"

_NEAR = 86_400
_CENTURY = 36_500 * 86_400
_STEP = "Every call fails from then on. Use a periodic token, or have Vault Agent keep a new one in ~/.vault-token"

_warned: dict[int, object] = {}  # By the token's hash, since a process has many connections.


class Lease(NamedTuple):
    seconds: int
    is_last: bool  # Vault cut it short at the token's maximum TTL.


def renew(api: Any, seconds: int | None = None) -> Lease:
    answer = api.renew_self(increment=seconds)
    return Lease(answer["auth"]["lease_duration"], "capped" in str(answer.get("warnings")))


def warn_if_ending(lease: Lease, token: str) -> None:
    """Log a warning once for each token, when it has less than a day left that no renewal can lengthen."""
    if lease.is_last and lease.seconds < _NEAR and _warned.setdefault(hash(token), lease) is lease:
        logging.getLogger("unghost").warning("Vault's token ends %s. %s.", _when(lease.seconds), _STEP)


def remark(api: Any, refusals: tuple[type[Exception], ...]) -> Remark:
    """Say when the token ends. The policy may refuse the lookup, the renewal or both."""
    about = lease = None
    with suppress(*refusals):
        about = api.lookup_self()["data"]
    if about and not about["expire_time"]:
        return Remark(CHECK, True, "It does not expire.")
    with suppress(*refusals):
        lease = _longest_lease(api)
    if lease is None and about:
        return _advice(f"It cannot be renewed, and ends {_when(about['ttl'])}")
    if lease is None:
        return _advice("It cannot be renewed, and only a policy with auth/token/lookup-self shows when it ends")
    if lease.is_last:
        return _advice(f"It reaches its maximum TTL {_when(lease.seconds)}")
    if about and about["explicit_max_ttl"]:
        left = about["creation_time"] + about["explicit_max_ttl"] - time.time()
        return _advice(f"It reaches its maximum TTL {_when(left)}")
    return Remark(CHECK, True, f"It is periodic, and lasts while a client runs at least every {span(lease.seconds)}.")


def _longest_lease(api: Any) -> Lease:
    """Ask for a century, and then for the usual time again. Only so does Vault show a role's or a mount's maximum."""
    if (usual := renew(api)).is_last:
        return usual
    if (longest := renew(api, _CENTURY)).seconds > usual.seconds:
        renew(api, usual.seconds)
    return longest


def _advice(end: str) -> Remark:
    return Remark(CHECK, True, f"{end}. {_STEP}", advice=True)


def _when(left: float) -> str:
    return f"in {span(left)}, at {times.short(time.time() + left)}"
