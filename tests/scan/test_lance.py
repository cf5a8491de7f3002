import gzip
import sys

import pytest

from unghost.scan.scanner import scan

lance = pytest.importorskip("lance")
pa = pytest.importorskip("pyarrow")

SECRET = "Alice said that her diagnosis is Ménière's disease"
TEXTS = [f"Person {number} said that her favourite number is {number * 7919}" for number in range(3000)]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def found(folder, needles):
    result = scan([folder], needles)
    assert not result.skipped
    return {hit.needle for hit in result.hits if hit.form.startswith("Lance")}


@pytest.fixture
def table(tmp_path):
    lance.write_dataset(pa.table({"text": [*TEXTS, SECRET]}), tmp_path / "t.lance")
    return tmp_path / "t.lance"


def test_a_deleted_row_that_a_byte_search_misses(table):
    dataset = lance.dataset(table)
    dataset.delete("text LIKE 'Alice%'")
    dataset.cleanup_old_versions(retain_versions=1)
    before = files(table)
    assert not any(SECRET.encode() in data for data in before.values())
    assert found(table, [SECRET, "Bob said something else entirely", TEXTS[0][-9:] + TEXTS[1][:9]]) == {0}
    assert files(table) == before


def test_a_data_file_without_its_table(table, tmp_path):
    (tmp_path / "odd %41 #?").mkdir()
    copy = next(table.glob("data/*")).rename(tmp_path / "odd %41 #?" / "copy.bak")
    assert found(copy.parent, [SECRET]) == {0}


def test_files_that_are_not_on_disk(table, tmp_path):
    (packed := tmp_path / "data.lance.gz").write_bytes(gzip.compress(next(table.glob("data/*")).read_bytes()))
    result = scan([packed, b"an image in memory"], [SECRET, "image in memory"])
    assert ({hit.needle for hit in result.hits}, result.skipped) == ({0, 1}, ())


@pytest.mark.parametrize("version", ["0.1", "2.0", "2.1", "2.2"])
def test_every_file_version(tmp_path, version):
    lance.write_dataset(pa.table({"text": [*TEXTS, SECRET]}), tmp_path, data_storage_version=version)
    result = scan([tmp_path], [SECRET])
    assert result.hits
    assert not result.skipped


def test_values_inside_any_type(tmp_path):
    vector = tuple(number / 64 for number in range(1, 17))
    columns = {
        "struct": pa.array([{"inner": ["text in a struct"]}, None]),
        "map": pa.array([[("k", "text in a map")], []], pa.map_(pa.string(), pa.string())),
        "dictionary": pa.array(["text in a dictionary", None]).dictionary_encode(),
        "binary": pa.array([b"\x00text in bytes", None], pa.large_binary()),
        "number": pa.array([4915112345678, None]),
        "half": pa.array([vector, None], pa.list_(pa.float32(), 16)).cast(pa.list_(pa.float16(), 16)),
        "time": pa.array([0, None], pa.timestamp("s")),
    }
    lance.write_dataset(pa.table(columns), tmp_path, data_storage_version="2.2")
    needles = ["text in a struct", "text in a map", "text in a dictionary", "text in bytes", "4915112345678", vector]
    assert found(tmp_path, needles) == set(range(6))


@pytest.mark.parametrize("damage", ["cut", "unfinished", "garbled"])
def test_what_cannot_be_decoded_is_not_clean(table, damage):
    path = next(table.glob("data/*"))
    data = path.read_bytes()
    path.write_bytes(data[:-300] + bytes(260) + data[-40:] if damage == "garbled" else data[:-100])
    if damage == "unfinished":
        path = path.rename(path.with_name(".tmpAb12Cd"))
    assert [skip.path for skip in scan([table], [SECRET]).skipped] == [str(path)]


def test_without_the_library_it_names_the_extra(table, monkeypatch):
    monkeypatch.setitem(sys.modules, "lance.file", None)
    [skip] = scan([table], [SECRET]).skipped
    assert "'lancedb'" in skip.reason
