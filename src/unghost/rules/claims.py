"""Reading another system's forget response and audit trail as evidence."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sized
from datetime import date
from typing import Any
from uuid import UUID

from unghost.errors import ForgetVerificationError, InvalidInput
from unghost.rules.verdict import Attestation, Evidence, Places, judge
from unghost.rules.vocabulary import Status, word

Fields = dict[str, Any]

_ATTESTATIONS = ("destruction_receipt", "purge_attestation", "destroyed_at")
_IDENTITY = ("record_id", "record_version")
_DECISIVE = frozenset(
    "forget_response audit_trail scope status replica_convergence read_path retention expired_at reclaimed_at "  # noqa: SIM905
    "backups purged_at tombstone original_value redaction_preimage event transaction_id key_id".split()
).union(_ATTESTATIONS, _IDENTITY)


def assert_lawful_erasure(
    forget_response: Mapping[str, Any] | None, audit_trail: Iterable[Mapping[str, Any]] | None
) -> None:
    """Raise `ForgetVerificationError` unless another system's answer amounts to `erased`.

    This judges what that system claims. It observes nothing, and it is no legal opinion.
    """
    verdict = judge(claimed_evidence(forget_response, audit_trail))
    if verdict.status is not Status.ERASED:
        raise ForgetVerificationError(verdict)


def claimed_evidence(forget_response: object, audit_trail: object) -> Evidence:
    response = fields(forget_response, "The forget response")
    response |= {name: identifier(response, name) for name in _IDENTITY}  # Once, since every event is held against it.
    trail = [fields(event, "An audit event") for event in _items(audit_trail, "The audit trail")]
    events = [event for event in trail if not _differ(event, response, "record_id")]
    retention = fields(response.get("retention"), "'retention'")
    return Evidence(
        hearsay=True,
        attestation=_attestation(response, events),
        backend_status=word(response.get("status")),
        converged=word(response.get("replica_convergence")) == "confirmed",
        reads_pinned=word(response.get("read_path")) == "primary",
        backups_declared=True,  # A response speaks for its backups by listing them, or none.
        tombstone_payload=any(map(_carries_payload, [*_objects(response.get("tombstone"), "'tombstone'"), *events])),
        ttl_shadow=not _missing(retention.get("expired_at")) and not _shown(retention.get("reclaimed_at")),
        retained_keys=_retained_keys(events),
        retained_backups=_retained_backups(response.get("backups")),
    )


def fields(value: object, what: str) -> Fields:
    """An object's fields by lower-case name, so that `Original_Value` cannot slip past."""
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
    """The objects in a field that may also be opaque, such as a receipt number."""
    items = value if isinstance(value, list | tuple) else [value]
    return [fields(item, what) for item in items if not _opaque(item)]


def _opaque(value: object) -> bool:
    """Anything else could hold fields that we would not see, so `fields` gets to refuse it."""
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


def _carries_payload(source: Fields) -> bool:
    preimage = source.get("redaction_preimage")
    return not _empty(source.get("original_value")) or not (preimage is False or _empty(preimage))


def _of_kind(events: list[Fields], kind: str) -> list[Fields]:
    return [event for event in events if word(event.get("event")) == kind]


def _attestation(response: Fields, events: list[Fields]) -> Attestation:
    identified = all(identifier(response, name) is not None for name in _IDENTITY)
    bound = [
        identified and not _names_another(response[name], response)
        for name in _ATTESTATIONS
        if _shown(response.get(name))
    ]
    bound += [all(_same(e, response, name) for name in _IDENTITY) for e in _of_kind(events, "destruction")]
    if not bound:
        return Attestation.NONE
    return Attestation.BOUND if any(bound) else Attestation.UNBOUND


def _names_another(attestation: object, response: Fields) -> bool:
    return any(_differ(part, response, name) for part in _objects(attestation, "An attestation") for name in _IDENTITY)


def _retained_keys(events: list[Fields]) -> Places:
    destroyed: dict[str | None, set[str | None]] = {}
    for event in _of_kind(events, "key_destruction"):
        destroyed.setdefault(identifier(event, "transaction_id"), set()).add(identifier(event, "key_id"))
    destroyed.pop(None, None)  # Two missing transaction ids do not match.
    for redaction in _of_kind(events, "redaction"):
        keys = destroyed.get(identifier(redaction, "transaction_id"))
        key = identifier(redaction, "key_id")
        if not keys or not (key is None or key in keys or None in keys):
            return ("a redaction has no key destruction in its own transaction",)
    return ()


def _retained_backups(backups: object) -> Places:
    # By position, since a backup's name can be a person's.
    return tuple(
        f"number {number} of the response's backups"
        for number, backup in enumerate(_items(backups, "'backups'"), 1)
        if not _missing(backup)
        and not (isinstance(backup, Mapping) and _shown(fields(backup, "A backup").get("purged_at")))
    )
