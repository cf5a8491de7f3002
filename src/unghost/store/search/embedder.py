"""The caller's embedding function, checked, and known again by what it makes of one sentence."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from unghost import disk
from unghost.errors import InvalidInput
from unghost.store.drafts import Draft, encode_vector
from unghost.store.search import words
from unghost.store.search.index import unit
from unghost.store.vector_spaces import FINGERPRINT

BATCH = 256

# Stored fingerprints come from this sentence and this seed, so neither may ever change.
_PROBE = "On Monday the user said that she likes green tea, lives near the old harbour and owns 2 cats."
_SEED = 0


class Embedder:
    def __init__(self, embed: object) -> None:
        self._embed = _function(embed)
        self._model: bytes | None = None

    @property
    def model(self) -> bytes:
        """A random projection of the probe's vector, which keeps its distance from another model's."""
        if self._model is None:
            vector = unit(np.frombuffer(self.vectors([_PROBE])[0], "<f4"))
            size = FINGERPRINT.size // 2
            signs = np.random.RandomState(_SEED).random_sample((size, len(vector))) < 0.5
            self._model = FINGERPRINT.pack(*np.where(signs, 1.0, -1.0) @ vector / np.sqrt(size))
        return self._model

    def vectors(self, texts: Sequence[str]) -> list[bytes]:
        packed: list[bytes] = []
        for start in range(0, len(texts), BATCH):
            batch = list(texts[start : start + BATCH])
            packed += _checked(self._embed(batch), len(batch))
        return packed

    def embedded(self, drafts: list[Draft], texts: Sequence[str] | None = None) -> list[Draft]:
        """The drafts, with a vector for each that has none."""
        lacking = [number for number, draft in enumerate(drafts) if draft.vector is None]
        wanted = [texts[n] if texts else text_of(drafts[n].key, drafts[n].value) for n in lacking]
        made = dict(zip(lacking, self.vectors(wanted), strict=True))
        return [replace(d, vector=made[n], model=self.model) if n in made else d for n, d in enumerate(drafts)]


def text_of(key: str, value: bytes) -> str:
    text = "\n".join(words.texts(msgspec.json.decode(value), fields=False))
    return text if text.strip() else key


def _function(embed: object) -> Callable[[list[str]], Any]:
    if isinstance(embed, str | os.PathLike):
        from unghost.store.search import local_model

        return local_model.load(None if embed == "local" else disk.checked_path(embed, "The model's folder"))
    function = getattr(embed, "embed_documents", embed)  # LangChain's embedders are objects.
    if not callable(function):
        raise InvalidInput("'embed' must be \"local\", a model's folder, or a function from texts to vectors.")
    return function


def _checked(answer: Any, count: int) -> list[bytes]:
    try:
        packed = [encode_vector(vector) for vector in answer]
    except (InvalidInput, TypeError):
        packed = []
    if len(packed) != count or len(set(map(len, packed))) != 1:
        raise InvalidInput("The embedder must return one vector of finite numbers for each text, all of one size.")
    return packed
