"""Reading another system's forget response and audit trail as evidence."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any
from uuid import UUID

from unghost.errors import InvalidInput
from unghost.rules.verdict import Attestation, Evidence, Places
from unghost.rules.vocabulary import word

Fields = dict[str, Any]

_ATTESTATIONS = ("destruction_receipt", "purge_attestation", "destroyed_at")
_IDENTITY = ("record_id", "record_version")
_DECISIVE = frozenset(
    "forget_response audit_trail scope status replica_convergence read_path retention expired_at reclaimed_at "  # noqa: SIM905
    "backups purged_at tombstone original_value redaction_preimage event transaction_id key_id".split()
).union(_ATTESTATIONS, _IDENTITY)

# How an attestation says whether the work was done. Field names are without case and punctuation.
_OUTCOMES = re.compile("(destruction|purge|erasure|deletion|job)?(status|state|result|outcome)")
_DONE = re.compile(
    r"(erased|purged|destroyed|deleted|shredded|completed?|success(ful)?|succeeded|ok|done|finished|confirmed|verified"
    r"|attested|valid|issued|signed|true|200|204)"
)
_MUST_HOLD = re.compile(rf"(is)?{_DONE.pattern}")
_MUST_NOT_HOLD = re.compile(r"(is|has)?(errors?(code|message)?|failed|failures?(reason)?|pending|partial|dryrun)")
_NOT_DONE = re.compile(
    r"^(no|none|null|nil|false|n/?a|unknown|never|tbd)$"
    r"|(?<![a-z0-9])(fail(ed|ure)?|error|pending|queued|scheduled|requested|in.progress|not|denied|rejected|cancell?ed"
    r"|aborted|incomplete|partial|skipped|unavailable|time(d.)?out)(?![a-z0-9])"
)
_MOMENTS = re.compile(r"\w*(edat|edon|edfor|date|time|timestamp)|at|when")
_DEADLINES = re.compile("expir|until|valid|retain|retention|deadline|due")  # These are rightly in the future.
_CLOCK_SKEW = 300
_WIDEST_ZONE = 14 * 3600


def claimed_evidence(forget_response: object, audit_trail: object, now: float = math.inf) -> Evidence:
    """Read what an answer claims. What it dates after `now`, in seconds since 1970, has not happened."""
    response = fields(forget_response, "The forget response")
    response |= {name: identifier(response, name) for name in _IDENTITY}  # Once, since every event is held against it.
    trail = [fields(event, "An audit event") for event in _items(audit_trail, "The audit trail")]
    events = [event for event in trail if not _differ(event, response, "record_id")]
    retention = fields(response.get("retention"), "'retention'")
    return Evidence(
        hearsay=True,
        attestation=_attestation(response, events, now),
        backend_status=word(response.get("status")),
        converged=word(response.get("replica_convergence")) == "confirmed",
        reads_pinned=word(response.get("read_path")) == "primary",
        backups_declared=True,  # A response speaks for its backups by listing them, or none.
        tombstone_payload=_carries_payload([response, *_objects(response.get("tombstone"), "'tombstone'"), *events]),
        ttl_shadow=not _missing(retention.get("expired_at")) and not _attests(retention.get("reclaimed_at"), now),
        retained_keys=_retained_keys(events, now),
        retained_backups=_retained_backups(response.get("backups"), now),
    )


def fields(value: object, what: str) -> Fields:
    """Return an object's fields by lower-case name, so that `Original_Value` cannot slip past."""
    if _missing(value):
        return {}
    if not isinstance(value, Mapping):
        raise InvalidInput(f"{what} must be an object with named fields.")
    repeated = {name for name, times in Counter(map(word, value)).items() if times > 1}
    if repeated & _DECISIVE:
        raise InvalidInput(f"{what} has two fields whose names differ only in case or spacing.")
    return {word(name): item for name, item in value.items()}


def _items(value: object, what: str) -> list[Any]:
    if _missing(value):
        return []
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise InvalidInput(f"{what} must be a list.")
    return list(value)


def _objects(value: object, what: str) -> list[Fields]:
    """List the objects in a field that may also be opaque, such as a receipt number."""
    items = value if isinstance(value, list | tuple) else [value]
    return [fields(item, what) for item in items if not _opaque(item)]


def _opaque(value: object) -> bool:
    """Whether a value can hold no fields.

    Anything else could hold fields that we would not see, so `fields` gets to refuse it.
    """
    if isinstance(value, str):
        return not value.lstrip().startswith("{")
    return value is None or isinstance(value, int | float | bytes | date | UUID)


def _empty(value: object) -> bool:
    return value is None or (isinstance(value, Sized) and len(value) == 0)


def _missing(value: object) -> bool:
    return value is False or _empty(value.strip() if isinstance(value, str) else value)


def _shown(value: object) -> bool:
    """Whether a field speaks for erasure. Zero does not: many encoders write it for "unset"."""
    if isinstance(value, Mapping | list | tuple):
        return not all(map(_missing, value.values() if isinstance(value, Mapping) else value))
    return not _missing(value) and value != 0


def identifier(source: Fields, name: str) -> str | None:
    value = source.get(name)
    if _missing(value):
        return None
    try:
        return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    except (RecursionError, ValueError):
        raise InvalidInput(f"'{name}' is nested too deeply, or has too many digits.") from None


def _same(one: Fields, other: Fields, name: str) -> bool:
    return identifier(one, name) is not None and identifier(one, name) == identifier(other, name)


def _differ(one: Fields, other: Fields, name: str) -> bool:
    pair = {identifier(one, name), identifier(other, name)}
    return len(pair) == 2 and None not in pair


def _within(value: object) -> Iterator[tuple[str, object]]:
    """Yield a value and all that it holds at any depth, each with its field's name, without case or punctuation."""
    waiting, seen = [("", value)], {}
    while waiting:
        yield (found := waiting.pop())
        name, item = found
        if isinstance(item, str) and item.lstrip().startswith(("{", "[")):
            with suppress(ValueError, RecursionError):
                item = json.loads(item)
        if isinstance(item, Mapping | list | tuple) and id(item) not in seen:
            seen[id(item)] = item  # Kept, so that no other object gets its id.
            if isinstance(item, Mapping):
                waiting += [(re.sub(r"[\W_]", "", word(field)), part) for field, part in item.items()]
            else:
                waiting += [(name, part) for part in item]


def _carries_payload(answer: object) -> bool:
    return any(
        not _empty(value) and (name == "originalvalue" or (name == "redactionpreimage" and value is not False))
        for name, value in _within(answer)
    )


def _attests(value: object, now: float) -> bool:
    """Whether a field says that something was done: it is there, admits no failure, and is not dated ahead."""
    return _shown(value) and not any(_retracts(name, part, now) for name, part in _within(value))


def _retracts(name: str, value: object, now: float) -> bool:
    """Whether one part of an attestation takes it back. A part without a name is the attestation itself."""
    if _MUST_NOT_HOLD.fullmatch(name):
        return _shown(value) and word(value) not in ("false", "no", "none", "0")
    if isinstance(value, Mapping | list | tuple) or _empty(value):
        return False
    if _OUTCOMES.fullmatch(name):
        return not _DONE.fullmatch(word(str(value) if isinstance(value, int) else value))
    if _MUST_HOLD.fullmatch(name):
        return not _shown(value) or bool(_NOT_DONE.search(word(value)))
    if name and (not _MOMENTS.fullmatch(name) or _DEADLINES.search(name)):
        return False
    return bool(_NOT_DONE.search(word(value))) or _earliest(value) > now + _CLOCK_SKEW


def _earliest(value: object) -> float:
    """Return the earliest moment that a date can mean, in seconds since 1970, or 0 for what is no date."""
    if isinstance(value, str):
        try:
            value = (
                float(value)
                if re.fullmatch(r"\d{10,}(\.\d+)?", value)
                else datetime.fromisoformat(value.strip().upper())
            )
        except ValueError:
            year = re.search(r"(?:^|[\s/.])(2\d{3})(?:$|[\s/.,])", str(value))  # As in 1 March 2099 or 2099/03/01.
            value = date(int(year[1]), 1, 1) if year else None
    if isinstance(value, date):
        moment = value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)
        zoned = moment.utcoffset() is not None
        return moment.timestamp() if zoned else moment.replace(tzinfo=UTC).timestamp() - _WIDEST_ZONE
    if not isinstance(value, int | float):
        return 0
    return next((value / unit for unit in (1, 10**3, 10**6, 10**9) if 0 < value < 10**11 * unit), 0)


def _of_kind(events: list[Fields], kind: str) -> list[Fields]:
    return [event for event in events if word(event.get("event")) == kind]


def _attestation(response: Fields, events: list[Fields], now: float) -> Attestation:
    identified = all(identifier(response, name) is not None for name in _IDENTITY)
    bound = [
        identified and not _names_another(response[name], response)
        for name in _ATTESTATIONS
        if _attests(response.get(name), now if name == "destroyed_at" else _undated(response.get(name), now))
    ]
    destructions = [event for event in _of_kind(events, "destruction") if _attests(event, now)]
    bound += [all(_same(event, response, name) for name in _IDENTITY) for event in destructions]
    if not bound:
        return Attestation.NONE
    return Attestation.BOUND if any(bound) else Attestation.UNBOUND


def _undated(attestation: object, now: float) -> float:
    """Return the time by which to judge an attestation. A receipt's number may look like a date, and is none."""
    is_date = isinstance(attestation, date) or (
        isinstance(attestation, str) and re.match(r"\s*\d{4}-\d\d-", attestation)
    )
    return now if is_date or isinstance(attestation, Mapping | list | tuple) else math.inf


def _names_another(attestation: object, response: Fields) -> bool:
    return any(_differ(part, response, name) for part in _objects(attestation, "An attestation") for name in _IDENTITY)


def _retained_keys(events: list[Fields], now: float) -> Places:
    destroyed: dict[str | None, set[str | None]] = {}
    for event in _of_kind(events, "key_destruction"):
        if _attests(event, now):
            destroyed.setdefault(identifier(event, "transaction_id"), set()).add(identifier(event, "key_id"))
    destroyed.pop(None, None)  # Two missing transaction ids do not match.
    for redaction in _of_kind(events, "redaction"):
        keys = destroyed.get(identifier(redaction, "transaction_id"))
        key = identifier(redaction, "key_id")
        if not keys or not (key is None or key in keys or None in keys):
            return ("a redaction has no key destruction in its own transaction",)
    return ()


def _retained_backups(backups: object, now: float) -> Places:
    # By position, since a backup's name can be a person's.
    return tuple(
        f"number {number} of the response's backups"
        for number, backup in enumerate(_items(backups, "'backups'"), 1)
        if not _missing(backup)
        and not (isinstance(backup, Mapping) and _attests(fields(backup, "A backup").get("purged_at"), now))
    )
