"""A LanceDB table that was loaded in a batch, and has an index of each common kind."""

from contextlib import contextmanager

import numpy as np
import pytest

from support.stores import Store, copy_of

SIZE = 16


def fillers(count, label="filler"):
    vectors = np.random.default_rng(0).normal(size=(count, SIZE)).tolist()
    return [{"id": f"{label}-{n}", "text": f"Filler number {n}", "vector": vectors[n]} for n in range(count)]


def schema():
    pa = pytest.importorskip("pyarrow")
    texts = [(name, pa.string()) for name in ("id", "user", "text")]
    return pa.schema([*texts, ("vector", pa.list_(pa.float32(), SIZE))], metadata={"made by": "a test"})


def _fill(path, filled):
    lancedb = pytest.importorskip("lancedb")
    table = lancedb.connect(path).create_table("memories", schema=schema())
    if not filled:
        return
    table.add(fillers(200))
    table.create_index("id", config=lancedb.index.BTree())
    table.create_index("text", config=lancedb.index.FTS(with_position=True, stem=False))
    table.create_index("vector", config=lancedb.index.IvfFlat(distance_type="cosine", num_partitions=1))


@contextmanager
def start(folder, filled=True):
    lancedb = pytest.importorskip("lancedb")
    pytest.importorskip("lance")
    path = copy_of(_fill, folder / "lancedb", filled)
    url = f"lancedb://{path}?table=memories&key=id&subject=user"
    yield Store(url, f"LanceDB {lancedb.__version__}", lambda canaries: count_left(path, canaries), path)


def count_left(path, canaries):
    """By checking out every version, as anyone with the folder could, and by a plain search of its files."""
    table = pytest.importorskip("lancedb").connect(path).open_table("memories")
    texts, vectors = set(), set()
    for version in table.list_versions():
        table.checkout(version["version"])
        rows = table.to_arrow().to_pydict()
        texts.update(rows["text"])
        vectors.update(tuple(vector) for vector in rows["vector"] if vector)
    files = [file.read_bytes() for file in path.rglob("*") if file.is_file()]
    return sum(
        text in texts
        or tuple(value["vector"]) in vectors
        or any(text.encode()[:200] in data or np.array(value["vector"], "<f4").tobytes() in data for data in files)
        for text, value in canaries
    )
