import gzip
import json
import random
import struct
import sys

import pytest

from support.cli import runner


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    return runner(capsys, monkeypatch, tmp_path)


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data").mkdir()
    (folder / "log.gz").write_bytes(gzip.compress(json.dumps(["Zoë in Denver"] * 9).encode()))
    (folder / "index").write_bytes(struct.pack("<3f", 0.25, -1.5, 3))
    return folder


def test_it_says_where_and_how_but_not_what(run, data):
    ran = run("scan", data, "--text", "Bob in Boston", "--text", "-", stdin="Zoë in Denver\r\n".encode())
    assert ran.code == 1
    assert ran.out.splitlines()[2].split()[:6] == ["text", "2", str(data / "log.gz"), "gzip,", "JSON", "escapes"]
    assert "Denver" not in ran.out + ran.err


def test_clean(run, data):
    ran = run("scan", data, "--text", "Bob in Boston")
    assert (ran.code, ran.err) == (0, "")
    assert ran.out.startswith("Clean. Scanned 2 files")


def test_a_vector_as_an_argument_a_file_or_input(run, data, tmp_path):
    vector = "[0.25, -1.5, 3]"
    (tmp_path / "v.json").write_text(vector)
    given = ["--vector", vector, "--vector", tmp_path / "v.json", "--vector", "-"]
    ran = run("scan", data, *given, "--json", stdin=vector.encode())
    assert (ran.code, ran.json["clean"]) == (1, False)
    assert ran.json["hits"] == [
        {"needle": f"vector {n}", "path": str(data / "index"), "form": "vector as float32", "where": "byte 0"}
        for n in (1, 2, 3)
    ]


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_path_that_holds_the_value_is_masked(run, data, options):
    (data / "alice%40example.org.txt").write_text("Alice@example.org")
    (data / "ALICE@example.org.gpg").write_text("sealed")
    out = run("scan", data, "--text", "Alice@example.org", *options).out
    assert "***.txt" in out
    assert "***.gpg" in out
    assert "example.org" not in out


def test_a_skip_is_named_and_is_not_clean(run, data):
    ran = run("scan", data, data / "none", "--text", "Bob")
    assert ran.code == 1
    assert f"Skipped {data / 'none'}: It does not exist." in ran.out


def test_no_files_is_not_clean(run, tmp_path):
    (tmp_path / "empty").mkdir()
    ran = run("scan", tmp_path / "empty", "--text", "Bob", "--json")
    assert (ran.code, ran.json["clean"], ran.json["files"]) == (1, False, 0)


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["", "--text", "Bob"],
        ["--text", ""],
        ["--text", "-"],
        ["--text", "-", "--vector", "-"],
        *(["--vector", bad] for bad in ["[0.77,", "0.77, 1", "[0.77]", "[0.77, true]", "[[0.77, 1]]", "[0.77, NaN]"]),
    ],
)
def test_bad_input_is_an_error_that_quotes_nothing(run, data, options):
    ran = run("scan", data, *options, stdin=b"\xff")
    assert (ran.code, ran.out) == (2, "")
    assert "0.77" not in ran.err


def test_a_terminal_gets_a_progress_bar(run, data, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert "Scanning" in run("scan", data, "--text", "Bob").err


def test_a_file_that_looks_encrypted_is_pointed_out(cli, tmp_path):
    (tmp_path / "cipher.db").write_bytes(random.Random(1).randbytes(4096))
    assert cli("scan", tmp_path / "cipher.db", "--text", "Denver", "--json").json["opaque"] == 1
    assert "encrypted" in cli("scan", tmp_path / "cipher.db", "--text", "Denver").out
