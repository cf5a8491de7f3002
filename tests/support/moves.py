"""A home to move, and what must be true of it at its new place."""

import unghost

from . import contents, problems

LEFT = {"b": "bystander", "c": "later"}


def fill(home, keys=None):
    """Leave the records of `LEFT`, a finished forget and one that waits for a hold. Returns the two receipts."""
    with unghost.open(home, keys=keys) as memory:
        memory.write_many([("a", "secret"), *LEFT.items()])
        memory.write("held", 1, subjects=["bob"])
        memory.hold(subject="bob", reference="CASE-1")
        return [memory.forget("a"), memory.forget_subject("bob")]


def assert_arrived(home, keys, receipts):
    with unghost.open(home, keys=keys, create=False) as memory:
        assert contents(memory) == LEFT
        assert memory.receipts() == receipts
        assert problems(memory) == ["cases"]
        assert unghost.verify_receipt(receipts[0].to_json(), memory.public_key()).complete
        assert [receipt.status for receipt in memory.release(memory.holds()[0].id)] == ["erased"]
