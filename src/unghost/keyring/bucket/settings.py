"""A bucket's settings, as far as they could keep a key that was destroyed, lose one, or show one to strangers."""

from contextlib import closing, suppress
from typing import Any, NamedTuple

from unghost.errors import KeyringError
from unghost.keyring.bucket.api import Api, Refused
from unghost.keyring.paged import parallel
from unghost.keyring.paged.store import Copies, Remark

_OPERATIONS = {
    "replication": "get_bucket_replication",
    "object lock": "get_object_lock_configuration",
    "lifecycle": "get_bucket_lifecycle_configuration",
}
_NOT_SET = (
    "ReplicationConfigurationNotFoundError",
    "ObjectLockConfigurationNotFoundError",
    "NoSuchObjectLockConfiguration",
    "NoSuchLifecycleConfiguration",
)
_ARCHIVES = ("GLACIER", "DEEP_ARCHIVE")  # An object there cannot be read until it is fetched back.
_EVERYONE = ("/AllUsers", "/AuthenticatedUsers")

_EXPIRING = "has a lifecycle rule that would expire or archive the keys. Take their prefix out of it"
_REPLICATED = "replicates the keys, and no forget reaches the replica"
_LOCKED = "has object lock, which can keep a page's older versions"


class Settings(NamedTuple):
    replicated: bool
    locked: bool
    expiring: bool
    unread: tuple[str, ...]

    @property
    def copies(self) -> Copies:
        return Copies(self.replicated, self.unread)


def read(api: Api) -> Settings:
    names, prefix = list(_OPERATIONS), api.address.prefix
    answers = parallel.each(lambda n: _setting(api, _OPERATIONS[names[n]]), range(len(names)))
    replication, lock, lifecycle = (answers[n] or {} for n in range(len(names)))
    return Settings(
        any(_applies(rule, prefix) for rule in replication.get("ReplicationConfiguration", {}).get("Rules", ())),
        lock.get("ObjectLockConfiguration", {}).get("ObjectLockEnabled") == "Enabled",
        any(_applies(rule, prefix) and _takes_away(rule) for rule in lifecycle.get("Rules", ())),
        tuple(name for n, name in enumerate(names) if answers[n] is None),
    )


def require_fit(api: Api, *, new: bool) -> Settings:
    found = read(api)
    if found.expiring:
        raise api.error(_EXPIRING)
    if new and (found.replicated or found.locked):
        raise api.error(f"{_REPLICATED if found.replicated else _LOCKED}. Use a bucket without that")
    return found


def was_never_versioned(api: Api) -> bool:
    """Whether the bucket never had versions. One that has had them says `Enabled` or `Suspended` from then on."""
    found = _setting(api, "get_bucket_versioning")
    return found is not None and "Status" not in found


def remarks(api: Api, head: str) -> list[Remark]:
    found, lacking = read(api), "so no forget is complete. Grant the rights in unghost's deploy/bucket-policy.json."
    problems = [
        f"It {problem}." for is_so, problem in ((found.expiring, _EXPIRING), (found.replicated, _REPLICATED)) if is_so
    ]
    if found.unread:
        problems.append(f"Its settings for {' and '.join(found.unread)} cannot be read, {lacking}")
    if _setting(api, "list_object_versions", Prefix=head, MaxKeys=1) is None and not was_never_versioned(api):
        problems.append(f"Its older versions cannot be listed, {lacking}")
    advice = [f"It {_LOCKED}."] if found.locked else []
    detail = " ".join(problems + advice) or "No replication, object lock or lifecycle rule reaches the keys."
    public = _is_public(api, head)
    access = (
        "It is public, so anyone may have copied the keys. Block public access."
        if public
        else "No sign that it is public."
    )
    return [
        Remark("bucket", not problems, detail, advice=bool(advice) and not problems),
        Remark("bucket access", True, access, advice=public),
    ]


def _setting(api: Api, operation: str, **arguments: object) -> dict[str, Any] | None:
    """Return None if it cannot be read. A server that does not have a feature has not switched it on."""
    try:
        return api.call(operation, **arguments)
    except Refused as refused:
        return {} if refused.code in _NOT_SET or refused.is_unsupported else None


def _applies(rule: dict[str, Any], prefix: str) -> bool:
    """Whether a rule can reach an object of ours. Those have no tags."""
    where = rule.get("Filter") or rule
    where = where.get("And") or where
    if rule.get("Status") == "Disabled" or where.get("Tag") or where.get("Tags"):
        return False
    start = where.get("Prefix") or ""
    ours = (f"{prefix}{name}" for name in ("head.json", "signing.json", "pages/"))
    return any(name.startswith(start) or start.startswith(name) for name in ours)


def _takes_away(rule: dict[str, Any]) -> bool:
    """Whether it acts on current versions. One that expires only the older ones does no harm."""
    archived = any(each.get("StorageClass") in _ARCHIVES for each in rule.get("Transitions", ()))
    return archived or any(rule.get("Expiration", {}).get(when) for when in ("Days", "Date"))


def _is_public(api: Api, head: str) -> bool:
    """Ask for the head without credentials. The policy and the access list may not be ours to read."""
    with suppress(Refused, KeyringError), closing(Api(api.address, signed=False)) as stranger:
        stranger.call("head_object", Key=head)
        return True
    grants = (_setting(api, "get_bucket_acl") or {}).get("Grants", ())
    by_policy = (_setting(api, "get_bucket_policy_status") or {}).get("PolicyStatus", {}).get("IsPublic")
    return bool(by_policy) or any(each.get("Grantee", {}).get("URI", "").endswith(_EVERYONE) for each in grants)
