"""A Chroma folder with one cosine collection, which already holds other people's records."""

import sqlite3
from contextlib import closing, contextmanager

import numpy as np
import pytest

from support.stores import Store, copy_of

SIZE = 16


def client(folder, **options):
    chromadb = pytest.importorskip("chromadb")
    return chromadb.PersistentClient(folder, chromadb.Settings(anonymized_telemetry=False), **options)


def _fill(path, count):
    with client(path) as chroma:
        collection = chroma.create_collection(
            "memories", embedding_function=None, configuration={"hnsw": {"space": "cosine"}}
        )
        collection.add(
            [f"filler-{number}" for number in range(count)],
            np.random.default_rng(0).normal(size=(count, SIZE)),
            documents=[f"Filler number {number}" for number in range(count)],
        )


@contextmanager
def start(folder, count=200):
    chromadb = pytest.importorskip("chromadb")
    path = copy_of(_fill, folder / "chroma", count)
    url = f"chroma://{path}?collection=memories&subject=user"
    yield Store(url, f"Chroma {chromadb.__version__}", lambda canaries: count_left(path, canaries), path)


def count_left(path, canaries):
    files = [file.read_bytes() for file in path.rglob("*") if file.is_file()]
    indexed = _indexed_texts(path)
    return sum(
        any(text.lower() in found for found in indexed)
        or any(text.encode()[:200] in data or _holds_vector(data, value["embedding"]) for data in files)
        for text, value in canaries
    )


def _holds_vector(data, vector):
    """As given, or normalised, whose last bits depend on who did the sum."""
    vector = np.asarray(vector, "<f4")
    if vector.tobytes() in data:
        return True
    unit = vector / np.linalg.norm(vector)
    floats = np.frombuffer(data[: len(data) // 4 * 4], "<f4")
    with np.errstate(all="ignore"):
        starts = np.flatnonzero(abs(floats[: max(0, len(floats) - len(unit) + 1)] - unit[0]) < 1e-6)
        return any(np.allclose(floats[start : start + len(unit)], unit, atol=1e-6) for start in starts)


def _indexed_texts(path):
    """Every text that the trigram index can rebuild, in lower case."""
    texts = {}
    with closing(sqlite3.connect(f"{(path / 'chroma.sqlite3').as_uri()}?mode=ro", uri=True)) as database:
        database.execute("CREATE VIRTUAL TABLE temp.terms USING fts5vocab(main, embedding_fulltext_search, instance)")
        for row, term in database.execute("SELECT doc, term FROM temp.terms ORDER BY doc, offset"):
            texts[row] = texts[row] + term[-1] if row in texts else term
    return list(texts.values())
