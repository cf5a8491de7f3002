import base64
import csv
import io
import json
import random
import re
import sqlite3
from contextlib import closing

import pytest

from unghost.errors import InvalidInput
from unghost.scan.scanner import scan, searchable
from unghost.scan.search import CHUNK

TEXT = 'Zoë said "<b>a/b</b>" & left 😀\n?>>'


def prose(seed, size):
    draw = random.Random(seed)
    return " ".join("".join(draw.choices("abcdefghijklmnopé", k=draw.randint(2, 9))) for _ in range(size))[:size]


def forms(data, text):
    return {hit.form for hit in scan([data], [text]).hits}


@pytest.fixture
def on_disk(tmp_path):
    def look(data, *texts):
        (tmp_path / "file").write_bytes(data)
        return scan([tmp_path / "file"], texts).hits

    return look


RAW = json.dumps(TEXT, ensure_ascii=False)


@pytest.mark.parametrize(
    ("written", "form"),
    [
        (TEXT.encode(), "UTF-8"),
        (TEXT.replace("ë", "e\u0308").encode(), "UTF-8"),
        (json.dumps(TEXT).encode(), "JSON escapes"),
        (RAW.encode(), "JSON escapes"),
        (json.dumps(TEXT).replace("/", "\\/").encode(), "JSON escapes"),
        (RAW.replace("<", "\\u003c").replace(">", "\\u003e").replace("&", "\\u0026").encode(), "JSON escapes"),
        (re.sub(r"(?<=\\u)....", lambda found: found[0].upper(), json.dumps(TEXT)).encode(), "JSON escapes"),
        (json.dumps(json.dumps({"a": TEXT})).encode(), "JSON inside JSON"),
        (json.dumps(RAW).encode(), "JSON inside JSON"),
        (TEXT.encode("utf-16-le"), "UTF-16"),
        (TEXT.encode("utf-16-be"), "UTF-16"),
        (base64.b64encode(json.dumps([TEXT]).encode()), "JSON in base64"),
    ],
)
def test_each_spelling_is_found_and_named(written, form):
    assert forms(b"before" + written + b"after", TEXT) == {form}
    assert forms(b"before" + written + b"after", TEXT.replace("left", "went")) == set()


@pytest.mark.parametrize("text", ["Ann O'Brien of Denver", 'Zoë "Z" O\'Brien'])
@pytest.mark.parametrize("as_json", [False, True])
def test_a_text_is_found_in_a_sql_dump_and_in_a_csv_file(text, as_json):
    stored, sheet = json.dumps({"name": text}) if as_json else text, io.StringIO()
    csv.writer(sheet).writerow([stored])
    assert forms(sheet.getvalue().encode(), text)
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE people AS SELECT ? AS name", [stored])
        assert forms("\n".join(database.iterdump()).encode(), text) == {"SQL or CSV quotes"}


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
@pytest.mark.parametrize("before", range(3))
@pytest.mark.parametrize("after", range(3))
@pytest.mark.parametrize("text", ["1???>>>user-01", "1???>>>user-001", "1???>>>user-0001"])
def test_base64_at_every_alignment_down_to_the_last_bit(encode, before, after, text):
    written = encode(b"\xff" * before + text.encode() + b"\xff" * after)
    assert forms(written, text) == {"base64"}
    assert forms(written, text[:-1] + "0") == forms(written, "0" + text[1:]) == set()


@pytest.mark.parametrize("text", ["America/Denver", prose(1, 3000)], ids=["short", "long"])
@pytest.mark.parametrize("inside", [0, 1, 7, 13])
def test_a_text_across_a_chunk_border_is_whole(on_disk, text, inside):
    (hit,) = on_disk(bytes(CHUNK - inside) + text.encode() + bytes(100), text)
    assert (hit.form, hit.where) == ("UTF-8", f"byte {CHUNK - inside:,}")


@pytest.mark.parametrize("others", [0, 40, 200], ids=lambda count: f"{count} other texts")
def test_any_96_bytes_of_a_long_text_are_a_fragment_and_63_are_not(on_disk, others):
    texts = [prose(seed, 2000).replace("é", "q") for seed in range(others + 16)]
    for size, expected in [(96, list(range(16))), (63, [])]:
        data = b"".join(b"#" * (n + 1) + text[900 + 5 * n :][:size].encode() for n, text in enumerate(texts[:16]))
        hits = on_disk(data, *texts)
        assert [(hit.needle, hit.form) for hit in hits] == [(n, "UTF-8, fragment") for n in expected]


def test_fragments_in_other_spellings():
    text = prose(2, 5000)
    assert forms(text.encode("utf-16-be")[3001:3400], text) == {"UTF-16, fragment"}
    assert forms(base64.b64encode(text.encode())[3001:3200], text) == {"base64, fragment"}
    assert forms(json.dumps(text).encode()[3001:3300], text) == {"JSON escapes, fragment"}


@pytest.mark.parametrize("filler", [" ", "\0", "0", "-=", "lorem ipsum "])
def test_a_repeat_is_no_fragment_but_counts_in_the_whole(filler):
    text = f"Alice {filler * 500} Denver"
    assert forms(f"Robert {filler * 600} Boston".encode(), text) == set()
    assert forms(text.encode(), text) == {"UTF-8"}


def test_a_short_shared_stretch_stays_short_when_escaped():
    shared = "利用者は次のように述べました。"
    assert forms(json.dumps(shared + "別" * 99).encode(), shared + "".join(map(chr, range(20000, 20099)))) == set()


@pytest.mark.parametrize("padding", [0, 300_000])
def test_identical_and_overlapping_texts_each_get_their_hits(padding):
    hits = scan([bytes(padding) + b"Alice Smith"], ["Alice Smith", "Alice", "Alice Smith", "ce Sm", "Bob"]).hits
    assert [hit.needle for hit in hits] == [0, 1, 2, 3]


def test_thousands_of_texts_in_one_pass(on_disk):
    texts = [f"The user with the number {n:05} lives at {prose(n, 20 + n % 200)}" for n in range(2000)]
    assert {hit.needle for hit in on_disk(json.dumps(texts[::2]).encode(), *texts)} == set(range(0, 2000, 2))


def test_a_result_never_holds_the_value():
    assert "Denver" not in repr(scan([b"America/Denver"], ["America/Denver"]))


def test_an_empty_text_is_refused_and_a_lone_surrogate_is_not():
    assert not searchable("")
    with pytest.raises(InvalidInput):
        scan([b""], [""])
    assert forms(json.dumps("half \ud83d").encode(), "half \ud83d") == {"JSON escapes"}
