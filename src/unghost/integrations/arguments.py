"""What every integration does with the memory that it is given."""

import logging

from unghost.errors import InvalidInput
from unghost.ledger.receipts import Receipt
from unghost.store.asynchronous import AsyncMemory
from unghost.store.memory import Memory


def blocking(memory: Memory | AsyncMemory) -> Memory:
    if isinstance(memory, AsyncMemory):
        return memory._memory
    if not isinstance(memory, Memory):
        raise InvalidInput("The memory must come from unghost.open or unghost.aopen.")
    return memory


def note_incomplete(receipt: Receipt) -> None:
    """For a framework whose delete has no way to answer."""
    if not receipt.complete:
        logging.getLogger("unghost").warning("%s: %s See receipt %s.", receipt.status, receipt.summary, receipt.id)
