"""What `pg_dump` writes, made by the real one."""

import subprocess

import pytest

from unghost.scan.model import Token
from unghost.scan.scanner import scan

from support.stores.langgraph_postgres import programs

TEXTS = [
    "A line\nand a\ttab, with a \\ in Zürich",
    "Packed into bytes, as a checkpoint is",
    "In a large object of its own",
]


@pytest.fixture(scope="module")
def dump(postgres, tmp_path_factory):
    postgres.sql("CREATE DATABASE dumped")
    dsn, folder = postgres.dsn.removesuffix("postgres") + "dumped", tmp_path_factory.mktemp("dumps")
    with pytest.importorskip("psycopg").connect(dsn, autocommit=True) as connection:
        connection.execute(
            "CREATE TABLE empty (n int); CREATE TABLE notes (id text PRIMARY KEY, body text, blob bytea)"
        )
        connection.execute("INSERT INTO notes SELECT n, repeat(md5(n::text), 9) FROM generate_series(1, 500) n")
        connection.execute("INSERT INTO notes VALUES ('u1041', %s, %s)", [TEXTS[0], b"\xd9\x25" + TEXTS[1].encode()])
        connection.execute("SELECT lo_from_bytea(0, %s)", [TEXTS[2].encode()])

    def made(*options):
        if not (path := folder / "".join(options)).exists():
            subprocess.run([programs() / "pg_dump", "--no-sync", "-d", dsn, "-f", path, *options], check=True)
        return path

    return made


@pytest.mark.parametrize("options", [["-Fc"], ["-Fc", "-Z0"], ["-Fp"], ["-Fp", "-Z1"], ["-Fd"], ["-Ft"]], ids="".join)
def test_texts_bytes_and_names_are_found_and_others_are_not(dump, options):
    found = scan([dump(*options)], [*TEXTS, Token(("u1041",)), "A text that no row has", Token(("u104",))])
    whole = {hit.needle for hit in found.hits if not hit.form.endswith("fragment")}
    assert (whole, found.skipped, found.opaque) == ({0, 1, 2, 3}, (), 0)


def test_a_hit_in_a_custom_archive_names_its_table(dump):
    assert [hit.form for hit in scan([dump("-Fc")], [TEXTS[1]]).hits] == ["pg_dump rows of the table notes"]


def test_an_archive_that_is_cut_short_or_damaged_is_never_clean(dump):
    whole = dump("-Fc").read_bytes()
    damaged = [whole[:end] for end in range(6, len(whole) - 1, len(whole) // 40)]
    damaged += [whole[:-2000] + bytes(50) + whole[-1950:], whole[:6] + b"\x63" + whole[7:]]
    assert [len(each) for each in damaged if scan([each], ["A text that no row has"]).clean] == []
