"""Each kind of text goes in all of its spellings, and what only looks like it stays."""

import base64
import random
import re
import unicodedata

import pytest

from unghost.errors import InvalidInput
from unghost.rules import unicode
from unghost.rules.mentions import Matcher
from unghost.rules.redaction import texts_in

from support import ROOT
from support.mentions import KINDS, sentence

UUID = "779c3c12-f7ae-4242-9b1d-303555014277"


@pytest.mark.parametrize("kind", KINDS)
def test_every_spelling_goes_and_no_look_alike_changes(kind, thorough):
    for seed in range(500 if thorough else 20):
        chance = random.Random(seed)
        asked, spellings, look_alikes = KINDS[kind](chance)
        for text in asked:
            matcher = Matcher([text])
            for written in [*asked, *spellings]:
                frame = sentence(chance, chance.choice(look_alikes))
                assert matcher.redacted(frame.replace("@@", written)) == frame.replace("@@", "[redacted]"), text
            for written in look_alikes:
                assert not matcher.is_in(sentence(chance, "more").replace("@@", written)), (text, written)


@pytest.mark.parametrize(
    ("text", "written", "left"),
    [
        ("DE89370400440532013000", "to DE89 3704 0044 0532 0130 00.", "to #."),
        ("4111 1111 1111 1111", "4111111111111111 123", "# 123"),
        ("Marchetti", "Mar\u00adchet\u00adti, March\u200betti", "#, #"),
        ("O'Brien", "O&#39;Brien, O&amp;#x27;Brien, O&rsquo;Brien &co;", "#, #, # &co;"),
        ("O&#39;Brien", "O'Brien", "#"),
        ("Lyon --> Oslo", "Lyon --> Oslo, Lyon-Oslo", "#, #"),
        ("O'Brien", "O\u02bcbrien", "#"),
        ("Ann Lee", "ann.lee+shop@x.com", "#+shop@x.com"),
        ("1985-03-04", "March the 4th, 1985", "#"),
        ("4242", "4242 2024-03-04, 4242-7, 12 4242", "# 2024-03-04, #-7, 12 #"),
        ("303-555-0142", "+33612345678 303-555-0142", "+33612345678 #"),
        ("Tom", "/srv/" + "exports/2024q3/" * 5 + "tom/notes", "/srv/" + "exports/2024q3/" * 5 + "#/notes"),
        ("Y\u0131lmaz", "YILMAZ", "#"),
        ("İpek", "IPEK, ipek", "#, #"),
        ("王伟", "请给王伟打电话", "请给#打电话"),
        ("Acme Inc", "Acme, Inc.", "#."),
        ("Alice Smith", "7,Alice,Smith,ex-Alice Smith", "7,#,ex-#"),
        ("Mary Ann Lee", "Mary-Ann Lee", "#"),
        ("ann@example.com", "ann [at] example [dot] com, or 邮箱ann@example.com。", "#, or 邮箱#。"),
        ("ann@bücher.de", "ann@xn--bcher-kva.de", "#"),
        ("example.com", "https://www.example.com/a, ann@Example.com.", "https://#/a, ann@#."),
        ("john.doe", "John Doe", "#"),
        ("192.168.1.11", "192.168.001.011:80, ip-192-168-1-11, 192[.]168[.]1[.]11", "#:80, ip-#, #"),
        ("2001:db8::1", "[2001:0DB8:0:0:0:0:0:0001]:80, from:2001:db8:0::1: no", "[#]:80, from:#: no"),
        ("::ffff:102:304", "::ffff:1.2.3.4", "#"),
        ("1985-03-04", "1985-03-04T10:00, 1985年3月4日生, 04MAR1985", "#T10:00, #生, #"),
        ("1/12/1990", "01.12.1990-02.12.1990", "#-02.12.1990"),
        ("+7 912 345 67 89", "8 (912) 345-67-89", "#"),
        ("8 (912) 345-67-89", "+79123456789", "#"),
        ("+39 02 1234 5678", "02 1234 5678", "#"),
        ("+44 20 7946 0958", "2079460958, tel:+44-20-7946-0958", "#, tel:#"),
        ("303-555-0142", "(303) 555-0142 (3035550142) 3035550143", "# (#) 3035550143"),
        ("555 0142", "303-555-0142", "303-#"),
        ("1,250,000", "$1250000", "$#"),
        ("12,500.00", "12500.00", "#"),
        (UUID, f"run-{UUID.upper()}, {UUID.replace('-', '')}", "run-#, #"),
    ],
)
def test_a_spelling_goes(text, written, left):
    assert Matcher([text]).redacted(written).replace("[redacted]", "#") == left


@pytest.mark.parametrize(
    ("text", "written"),
    [
        ("ann@example.com", "mary.ann@example.com"),
        ("ann@example.com", "ann+shop@example.com"),
        ("ann@example.com", "ann at example dot com"),
        ("ann@example.com", "ann_example_com"),
        ('"ann@example.com",', "mary.ann@example.com"),
        ("192.168.1.11/24", "192.168.11.1/24"),
        ("example.com", "mail.example.com"),
        ("example.com", "my-example.com"),
        ("+44 20 7946 0958", "+1 207-946-0958"),
        ("303-555-0142", "555-0142"),
        ("303-555-0142", "303-555-0142-77"),
        ("1921681110", "192.168.11.10"),
        ("1,250,000", "12,500.00"),
        ("192.168.1.11", "192.168.11.1"),
        ("1/12/1990", "11/2/1990"),
        ("1/12/1990", "1990-12-01"),
        ("1/12/1990", "10.1.12.1990"),
        ("1985-03-04", "03/04/1985"),
        ("1985-03-24", "3/24/85"),
        ("Alice Smith", "Smith, Alice"),
        ("Alice Smith", "Alice J. Smith"),
        ("Alice Smith", "Dr A. Smith"),
        ("Alice J. Smith", "Alice Smith"),
        ("Ann Lee", "Ann, Lee and Bob"),
        ("Ann Lee", "Mary-Ann Lee"),
        ("Søren", "Soren"),
        ("Müller", "Mueller"),
        ("Mueller", "Müller"),
        ("Ann", "Ann\u00adual"),
        ("王伟", "他是国王。伟大"),
        ("779c3c12", UUID),
        ("+44 20 7946 0958", "+33 20 7946 0958"),
        ("123-45-6789", "+33 1 23 45 67 89"),
        ("123-45-6789", "12345-6789"),
        ("4242", "303-555-4242"),
        ("4242", "4111 4242 1111 1111"),
        ("Ann Lee", "mary.ann.lee@x.com"),
        ("1985-03-04", "Mon Mar 04 00:00:00 UTC 1985"),
        ("12 Main Street", "12 Main St"),
        ("Иван Петров", "Ивану Петрову"),
        ("José García", "José García".encode().decode("cp1252")),
    ],
)
def test_what_is_in_doubt_stays_and_is_a_near_miss(text, written):
    matcher = Matcher([text])
    assert matcher.redacted(written) == written
    assert matcher.could_be_in(written)
    assert matcher.is_near(written)


@pytest.mark.parametrize(
    ("text", "written"),
    [
        ("4242", UUID),
        ("4242", "9f86d081884c7d654242eaa0c55ad015"),
        ("Alice Smith", "Alice rang, and much later so did Bob Smith"),
        ("Alice Smith", "a smith"),
        ("ann@example.com", "bob@example.com"),
        ("303-555-0142", "212-555-0142"),
    ],
)
def test_chance_is_not_even_a_near_miss(text, written):
    matcher = Matcher([text])
    assert not matcher.is_in(written)
    assert not matcher.is_near(written)


def test_the_manuals_table_is_true():
    page = (ROOT / "docs/how-to/redaction.md").read_text(encoding="utf-8")
    rows = page.partition("| Kind | Text | Goes | Near miss |")[2].partition("\n\n")[0].splitlines()[2:]
    assert len(rows) > 10
    for row in rows:
        [text], going, near = (re.findall("`(.*?)`", cell) for cell in row.split("|")[2:5])
        matcher = Matcher([text])
        assert [each for each in going + near if matcher.is_in(each)] == going
        assert [each for each in near if matcher.could_be_in(each) and matcher.is_near(each)] == near


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes, bytes])
def test_an_image_is_no_prose(encode):
    noise = random.Random(1).randbytes(60_000)
    planted = b" Tom " if encode is bytes else base64.b64decode("A+Tom/AA")
    [plain], [by_chance] = (texts_in(encode(noise[:3000] + each + noise[3000:])) for each in (b"", planted))
    names = Matcher(["Ann", "Bob", "Eve", "Ian", "Joe", "Kim", "Lee", "Max"])
    assert not names.is_in(plain)
    assert encode is bytes or not names.is_near(plain)
    tom = Matcher(["Tom"])
    assert tom.redacted(by_chance) == by_chance
    assert tom.is_near(by_chance)
    assert encode is bytes or tom.redacted(f"Tom: {by_chance}\nTom") == f"[redacted]: {by_chance}\n[redacted]"


def test_a_name_in_two_fields_is_a_near_miss():
    matcher = Matcher(["Alice Smith"])
    assert matcher.is_spread_over(texts_in({"first": "Alice", "age": 7, "last": "Smith"}))
    assert not matcher.is_spread_over(texts_in({"first": "Bob", "last": "Smith", "note": "He has not met Alice"}))


@pytest.mark.parametrize(
    ("key", "is_mention"),
    [("4242", True), ("card-4242", True), ("1f-4242-07", False), ("V1StG8R_4242-my5T", False), (UUID, False)],
)
def test_a_short_number_in_a_key_that_is_an_id_is_there_by_chance(key, is_mention):
    assert Matcher(["4242"]).is_in_name(key) == is_mention


@pytest.mark.parametrize("text", ["王", "あい"])
def test_one_syllable_is_still_too_short(text):
    with pytest.raises(InvalidInput, match="too short"):
        Matcher([text])


def test_no_long_run_of_marks_reaches_pythons_quadratic_sort(monkeypatch):
    from unghost.store.search.words import words

    lengths, real = [], unicodedata.normalize
    monkeypatch.setattr(unicodedata, "normalize", lambda form, text: lengths.append(len(text)) or real(form, text))
    for marks in ("\u0301\u0323", "\uff9e\u0323", "\u0f73\u0f71"):
        hostile = "a" + marks * 1000
        assert Matcher(["Alice"]).redacted(f"{hostile} Alice") == f"{hostile} [redacted]"
        assert words(f"{hostile} Alice")[-1] == "alice"
    assert max(lengths) < 100


def test_every_mark_is_known_to_the_linear_normalization():
    marks = [each for each in map(chr, range(0x20000)) if unicodedata.combining(unicodedata.normalize("NFKD", each)[0])]
    assert [each for each in marks if each.isalnum()] == ["\uff9e", "\uff9f"]
    ordinary = "e\u0323\u0301 " + "\u2500" * 40
    assert unicode.normalize("NFC", ordinary) == unicodedata.normalize("NFC", ordinary)
