"""The statuses, signals and cautions that the library, the CLI and receipts share."""

from enum import StrEnum

from msgspec import Struct


class Status(StrEnum):
    """How far a forget got. Of those that apply, the first listed wins."""

    ABSENT = "absent"
    HELD = "held"
    GHOST = "ghost"
    QUARANTINED = "quarantined"
    UNVERIFIED = "unverified"
    WAIVED = "waived"
    HIDDEN = "hidden"
    ERASED = "erased"

    @property
    def complete(self) -> bool:
        return self in (Status.ABSENT, Status.WAIVED, Status.HIDDEN, Status.ERASED)


class Scope(StrEnum):
    """What a policy asks of a forget."""

    ERASURE = "erasure"
    VISIBILITY = "visibility"


class Signal(Struct, frozen=True):
    """One finding that stands between a forget and its completion."""

    code: str
    reason: str
    next_step: str


class Caution(Struct, frozen=True):
    """One reason why a forget may have reached less, or more, than the person meant. It changes no status."""

    code: str
    count: int
    reason: str
    next_step: str


# An agent may repeat these, so only the last one speaks of erasure.
SUMMARIES = {
    Status.ABSENT: "Nothing matched, so there was nothing to forget.",
    Status.HELD: "The data is out of use, but a legal hold keeps it stored until the hold is released.",
    Status.GHOST: "The forget is not complete: there is evidence that the data still exists.",
    Status.QUARANTINED: "The forget is not complete yet: it may still be on its way to other copies.",
    Status.UNVERIFIED: "The forget was accepted, but the data has not been shown to be gone from storage.",
    Status.WAIVED: "The data has not been shown to be gone from storage, and the owner closed the case with a reason.",
    Status.HIDDEN: "The data can no longer be read, but it may still be stored.",
    Status.ERASED: "The data is erased: its destruction is attested on every known copy.",
}

ONLY_EARLIER_VERSIONS = (
    "No record has it now, but the earlier versions of {} may have had it. Their keys were destroyed."
)

# Where a judge chose. Nobody has read everything, so these never speak of all that is stored on the matter.
CHOSEN_ERASED = "What was chosen is erased: its destruction is attested on every known copy."
ONLY_CHOSEN = "Anything on the same matter that was not found and chosen stays."
NOTHING_CHOSEN = "Nothing was chosen, so nothing was forgotten. Anything stored on the matter stays."

# code: (the status it leads to, reason, next step)
SIGNALS = {
    "legal-hold": (
        Status.HELD,
        "A legal hold covers the record",
        "Release the hold when it ends; destruction follows.",
    ),
    "readable": (
        Status.GHOST,
        "A read after the forget returned the value",
        "Keep the key out of use, and sweep once the lag has passed. If it still reads, `reconcile` the key, or after"
        " a restore sweep with --erase-restored.",
    ),
    "residue": (
        Status.GHOST,
        "A scan found the value's bytes",
        "Purge the store's files, then scan again. What is still found needs its own entry, or cleaning by hand.",
    ),
    "tombstone-payload": (
        Status.GHOST,
        "The tombstone or an audit event carries the value",
        "Remove the payload there, and have the store write tombstones without one.",
    ),
    "key-retained": (
        Status.GHOST,
        "A key that opens the value was not destroyed with it",
        "Destroy the key, then judge the forget again.",
    ),
    "ttl-shadow": (
        Status.GHOST,
        "The record expired, but its storage was not reclaimed",
        "Run the store's retention sweep.",
    ),
    "backup-retained": (
        Status.GHOST,
        "A backup, snapshot or key mirror can still yield the value",
        "Purge that copy, or wait until it ages out. For a key mirror, bring it back and sweep.",
    ),
    "within-lag": (
        Status.QUARANTINED,
        "The forget may not have reached every node that serves reads",
        "Remove any cause that is named, and verify again when the lag has passed and every node answers. Retire a node"
        " that is gone for good.",
    ),
    "no-attestation": (
        Status.UNVERIFIED,
        "Nothing attests that the value was destroyed",
        "Purge the store, or get an attestation of destruction that names this record and version.",
    ),
    "unbound-attestation": (
        Status.UNVERIFIED,
        "No attestation is tied to this record id and version",
        "Get one that names both.",
    ),
    "replica-unconfirmed": (
        Status.UNVERIFIED,
        "The replicas are not confirmed to have applied the forget",
        "Confirm that every replica has converged.",
    ),
    "weak-status": (
        Status.UNVERIFIED,
        "The back end's own status is neither 'erased' nor 'purged'",
        "Ask the back end to purge the record.",
    ),
    "scan-inconclusive": (
        Status.UNVERIFIED,
        "The scan cannot show that the value is gone",
        "Remove that cause if you can, then purge and judge the case again.",
    ),
    "backups-unknown": (
        Status.UNVERIFIED,
        "Nobody declared whether there are backups",
        "List the backups, or declare that there are none. For a key server, that is snapshots= in the keys' URL.",
    ),
    "restore-pending": (
        Status.UNVERIFIED,
        "The data was rolled back, and nobody has accepted that yet",
        "Check that this is the copy you want, then run `unghost restore --finish`.",
    ),
}

# A field of `Circumstances`: (code, what is counted, reason, next step). A summary repeats the reason.
CAUTIONS = {
    "empty_home": (
        "empty-home",
        "",
        "This memory has never held a record, so the data may be in another one.",
        "Check the home's path and the working directory, or name the back end.",
    ),
    "empty_stores": (
        "nothing-in-store",
        "",
        "Nothing matched in {}, where the data may have another name.",
        "Check how that store names the person's records.",
    ),
    "unsearched_stores": (
        "not-searched",
        "",
        "Data that was deleted or overwritten earlier could not be looked for in {}, so it may still be there.",
        "The receipt's checks give the cause. Purge that store, and check its backups yourself.",
    ),
    "in_home": (
        "outside-scope",
        "record",
        "This leaves out {} that this memory itself keeps under the same name.",
        "Forget it here too, without the back end.",
    ),
    "still_open": (
        "still-open",
        "",
        "An earlier forget may have included it and is not complete, so it may still be stored.",
        "Follow that case with `unghost cases`.",
    ),
    "unattributed": (
        "unattributed",
        "record",
        "This leaves out at least {} saved without saying whose data it is.",
        "Give each integration its subjects. Forget what it has saved so far by namespace, thread or mentions.",
    ),
    "outside": (
        "outside-scope",
        "conversation",
        "This leaves out {} that the same people have elsewhere.",
        "Ask again with the subject in place of the namespace.",
    ),
    "namesakes": (
        "outside-scope",
        "record",
        "This leaves out {} with the namespace's own name.",
        "Forget that name as a key too, if it is the same person's.",
    ),
    "similar_names": (
        "similar-name",
        "name",
        "This leaves out the data of {} with only other capitals, accents or spaces.",
        "Forget that spelling too, if it is the same person.",
    ),
    "near_misses": (
        "near-misses",
        "record",
        "Something close to the text remains in {}.",
        "Read the near misses, and forget those spellings too if they are the same.",
    ),
    "unread_files": (
        "not-searched",
        "record",
        "An attached file in {} could not be searched, so the data may still be in that file.",
        "If the file may have it, forget that message or its conversation.",
    ),
    "near_matches": (
        "near-misses",
        "record",
        "This leaves out {} that the filter may have meant: written in another way, or part of a conversation.",
        "Read the near misses. Forget a record by its key, and what a conversation says by its mentions.",
    ),
    "unknown_fields": (
        "unknown-field",
        "field",
        "The filter names {} that no record there has, so it may not have picked what was meant.",
        "Compare the filter's names with a stored value. To take the records that lack a field, compare it with null.",
    ),
    "unmatched_keys": (
        "unmatched",
        "key",
        "Nothing was found under {} of the list.",
        "Check the spelling and the namespace, unless that was forgotten earlier.",
    ),
    "shared": (
        "shared",
        "record",
        "This includes {} that also named somebody else.",
        "Write again what the others still need, without this person's part.",
    ),
    "anybodys": (
        "shared",
        "record",
        "This takes {} whole, and not only the mention, from a person who may not be the one who asked.",
        "Look at a dry run first. To spare other people's records, search one subject's.",
    ),
    "restored_stores": (
        "restored",
        "",
        "The data came back once in {}, from a copy that may still exist.",
        "Find the copy that was restored, and list it among that store's backups.",
    ),
    "rekeyed": (
        "backups-outdated",
        "record",
        "Earlier backups can no longer restore {} that this memory keeps.",
        "Make a new backup.",
    ),
}

VISIBILITY_SIGNALS = frozenset({"readable", "within-lag", "replica-unconfirmed"})


def word(value: object) -> str:
    """Return a word as the rules compare it: without case or surrounding space."""
    return value.strip().casefold() if isinstance(value, str) else ""
