"""What may remain in mem0 after a forget, where no scan could tell whose it is. Each phrase goes into a receipt."""

from collections.abc import Iterator

from unghost.backends.mem0 import erasure, values
from unghost.backends.mem0.erasure import Parts
from unghost.backends.mem0.history import OWNERLESS, SOURCE
from unghost.guard.protocol import Namespace

_UNPURGED = "mem0 has not been purged since history or messages that may belong to it were deleted, so purge again"


def about_memory(parts: Parts, memory_id: str) -> Iterator[str]:
    stays = [(note.form, erasure.holder_text(parts, note) is not None) for note in parts.history.kept(memory_id)]
    if (SOURCE, True) in stays:
        yield (
            "mem0 keeps saved messages that the memory may have come from, so forget their session "
            f"(in the namespace {values.CONVERSATIONS[0]}) or its user, with a purge"
        )
    if any(form != OWNERLESS and not present for form, present in stays):
        yield _UNPURGED


def about_subject(parts: Parts, subject: str) -> Iterator[str]:
    deleted, missing = erasure.unstored(parts)
    others = {key for entity in parts.entities.all() if values.user_of(entity) for key in entity.links}
    elsewhere = parts.memories.in_other_collections(missing)
    if any(values.user_of(point) == subject for point in elsewhere):
        yield "another collection has memories of the subject, with their history in this store, so forget them there"
    yield from _ownerless(parts, deleted - others, missing - others - {point.id for point in elsewhere})


def about_namespace(parts: Parts, namespace: Namespace) -> Iterator[str]:
    """Yield the doubts that remain after a namespace is forgotten.

    Only a memory that was written through a guard has a namespace, and its id shows that.
    """
    if namespace not in (values.CONVERSATIONS, values.DELETED, values.MISSING):
        deleted, missing = (set(filter(values.is_derived, ids)) for ids in erasure.unstored(parts))
        elsewhere = parts.memories.in_other_collections(missing)
        known = {point.id for point in elsewhere if values.name_of(*point)[0][: len(namespace)] != namespace}
        yield from _ownerless(parts, deleted, missing - known)


def _ownerless(parts: Parts, deleted: set[str], missing: set[str]) -> Iterator[str]:
    if deleted:
        yield (
            "mem0's history keeps memories that mem0 deleted, and does not say whose they were, so forget "
            f"the namespace {values.DELETED[0]}, which is everybody's, with a purge"
        )
    if missing:
        yield (
            "mem0's history keeps memories that this vector store lacks, and does not say whose they are, so give "
            f"each store its own history or, if they are lost, forget the namespace {values.MISSING[0]}"
        )
    if any(note.form == OWNERLESS for note in parts.history.kept()):
        yield _UNPURGED
