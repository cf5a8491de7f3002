"""The caller's embedder: checked, asked within its limits, and known again by what it makes of one sentence."""

import inspect
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from unghost import disk
from unghost.errors import InvalidInput
from unghost.store.drafts import Draft, encode_vector
from unghost.store.search import pieces
from unghost.store.search.index import unit
from unghost.store.vector_spaces import FINGERPRINT
from unghost.wording import counted

BATCH = 256

# Stored fingerprints come from this sentence and this seed, so neither may ever change.
_PROBE = "On Monday the user said that she likes green tea, lives near the old harbour and owns 2 cats."
_SEED = 0

_LONGEST = 8000  # Characters in one text. The pieces stand for the rest.
_SHORT = 500  # A text that fails at this length does not fail for its length.


class Embedding(NamedTuple):
    vector: bytes
    pieces: bytes | None  # The vectors of a long text's pieces, one after another.


class Embedder:
    def __init__(self, embed: object) -> None:
        self._embed, self._embed_query = _functions(embed)
        self._model: bytes | None = None
        self._batch = BATCH

    @property
    def model(self) -> bytes:
        """A random projection of the probe's vector, which keeps its distance from another model's."""
        if self._model is None:
            vector = unit(np.frombuffer(self._ask([_PROBE])[0], "<f4"))
            size = FINGERPRINT.size // 2
            signs = np.random.RandomState(_SEED).random_sample((size, len(vector))) < 0.5
            self._model = FINGERPRINT.pack(*np.where(signs, 1.0, -1.0) @ vector / np.sqrt(size))
        return self._model

    def query(self, text: str) -> bytes:
        """Embed a query, on the embedder's query side if it has one."""
        return _checked(self._embed_query([text[:_LONGEST]]), 1)[0]

    def vectors(self, texts: Sequence[str]) -> list[bytes | None]:
        """Return each text's vector, or None for one that the embedder refuses while it takes others."""
        made: list[bytes | None] = []
        while batch := [text[:_LONGEST] for text in texts[len(made) : len(made) + self._batch]]:
            made += self._as_far_as_it_goes(batch)
        if len({len(vector) for vector in made if vector}) > 1:
            raise _wrong_answer()
        return made

    def embeddings(self, texts: Sequence[str]) -> list[Embedding | None]:
        """Embed each text whole, and a long one in pieces too."""
        parts = [[text, *pieces.to_embed(text)] for text in texts]
        made = iter(self.vectors([part for each in parts for part in each]))
        found = [_embedding([next(made) for _ in each]) for each in parts]
        if failed := found.count(None):
            message = "The embedder refused %s. Only keywords find such a record."
            logging.getLogger("unghost").warning(message, counted(failed, "record"))
        return found

    def embedded(self, drafts: list[Draft], texts: Sequence[str] | None = None) -> list[Draft]:
        """Return the drafts, with a vector for each that has none and can get one."""
        lacking = [number for number, draft in enumerate(drafts) if draft.vector is None]
        wanted = [texts[n] if texts else pieces.text_of(drafts[n].key, drafts[n].value) for n in lacking]
        made = dict(zip(lacking, self.embeddings(wanted), strict=True))
        return [
            replace(draft, vector=own.vector, pieces=own.pieces, model=self.model) if (own := made.get(n)) else draft
            for n, draft in enumerate(drafts)
        ]

    def _ask(self, batch: list[str]) -> list[bytes]:
        return _checked(self._embed(batch), len(batch))

    def _as_far_as_it_goes(self, batch: list[str]) -> list[bytes | None]:
        """Halve a batch that fails, and then a text. No two embedders name their limits in the same way."""
        try:
            return list(self._ask(batch))
        except Exception:  # noqa: BLE001 - If the embedder itself is at fault, the probe raises its error.
            pass
        self._ask([_PROBE])
        if len(batch) == 1:
            with suppress(Exception):  # The failure may have been a passing one, and a text that is cut stays so.
                return list(self._ask(batch))
            return self._as_far_as_it_goes([batch[0][: len(batch[0]) // 2]]) if len(batch[0]) > _SHORT else [None]
        half, made = (len(batch) + 1) // 2, []
        try:
            made += self._ask(batch[:half])
            made += self._ask(batch[half:])
        except Exception:  # noqa: BLE001
            pass
        else:
            self._batch = min(self._batch, max(half, 8))  # Its size was the only fault.
        rest = [batch[half:]] if made else [batch[:half], batch[half:]]
        return [*made, *(vector for part in rest if len(made) < len(batch) for vector in self._as_far_as_it_goes(part))]


def _embedding(vectors: list[bytes | None]) -> Embedding | None:
    """A part that was refused is like nothing, and the others still count."""
    if (size := max(len(vector or b"") for vector in vectors)) == 0:
        return None
    whole, *parts = (vector or bytes(size) for vector in vectors)
    return Embedding(whole, b"".join(parts) or None)


_Function = Callable[[list[str]], Any]


def _functions(embed: object) -> tuple[_Function, _Function]:
    """Return the function for records, and that for queries."""
    if isinstance(embed, str | os.PathLike):
        from unghost.store.search import local_model

        local = local_model.load(None if embed == "local" else disk.checked_path(embed, "The model's folder"))
        return local, local
    function = getattr(embed, "embed_documents", embed)  # LangChain's embedders are objects.
    if not callable(function):
        raise InvalidInput("'embed' must be \"local\", a model's folder, or a function from texts to vectors.")
    if not callable(for_query := getattr(embed, "embed_query", None)):
        return function, function
    if "input" in inspect.signature(for_query).parameters:  # Chroma's takes a list.
        return function, for_query
    return function, lambda texts: [for_query(texts[0])]


def _checked(answer: Any, count: int) -> list[bytes]:
    try:
        packed = [encode_vector(vector) for vector in answer]
    except (InvalidInput, TypeError):
        packed = []
    if len(packed) != count or len(set(map(len, packed))) != 1:
        raise _wrong_answer()
    return packed


def _wrong_answer() -> InvalidInput:
    return InvalidInput("The embedder must return one vector of finite numbers for each text, all of one size.")
