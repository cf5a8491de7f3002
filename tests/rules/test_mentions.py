import json
import unicodedata
from contextlib import nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unghost.errors import InvalidInput
from unghost.rules import fields, folding
from unghost.rules.mentions import Matcher
from unghost.rules.redaction import texts_in, without_mentions

from support import everything_in


def marked(text, written):
    return Matcher([text], allow_short=True).redacted(written).replace("[redacted]", "#")


@pytest.mark.parametrize(
    ("text", "written", "left"),
    [
        ("Alice", "ALICE's cat met alice.", "#'s cat met #."),
        ("Alice", "user_alice_2", "user_#_2"),
        ("Alice", "\uff21\uff4c\uff49\uff43\uff45!", "#!"),
        ("Alice", "\u2764\ufe0fAlice", "\u2764\ufe0f#"),
        ("Alice", "\ufb01ne Maß… Alice ½", "\ufb01ne Maß… # ½"),
        ("Alice", "\u1e9e\u0345\uff9e\u0323 Alice ok", "\u1e9e\u0345\uff9e\u0323 # ok"),
        ("Straße", "STRASSE 5", "# 5"),
        ("Alice", "Maß für Maß: Alice, ok", "Maß für Maß: #, ok"),
        ("Ann", "1.Ann, Ann.1", "1.#, #.1"),
        ("555 0142 777", "tel +5550142777", "tel #"),
        ("303-555-0142", "ring 1.303.555.0142 now", "ring # now"),
        ("303-555-0142", "ring 1 303 555 0142 now", "ring # now"),
        ("555-0142", "room 1 555-0142", "room 1 #"),
        ("José", "Jose\u0301 e\u0301", "# e\u0301"),
        ("Οδυσσεύς", "ΟΔΥΣΣΕΎΣ", "#"),
        ("山田太郎", "昨日山田 太郎さんに", "昨日#さんに"),
        ("Alice", "昨日Aliceに", "昨日#に"),
        ("김철수", unicodedata.normalize("NFD", "김철수") + "는", "#는"),
        ("ガイド", "ｶﾞｲﾄﾞ ok", "# ok"),
        ("Acme Corp", "acme-corp, Acme_Corp, acme - corp, Acme\r\nCorp, #AcmeCorp", "#, #, #, #, ##"),
        ("gate-28", "Gate 28, gate28.", "#, #."),
        ("ab ab", "ab ab ab", "#"),
        ("a.b@example.com", "to <A.B@example.com>", "to <#>"),
        ("a.b@example.com", "?to=a.b%40example.com&x", "?to=#&x"),
        ("José", r'said {"to": "x\nJos\u00e9"}', r'said {"to": "x\n#"}'),
        ("nancy", r"C:\nancy", r"C:\#"),
        ("50", "50 at 8:50, or 50. Then 50: 50%", "# at 8:50, or #. Then #: #%"),
        ("17", "3.17, 17.3, 17", "3.17, 17.3, #"),
        ("500", "1,500 and 500,000 and 500", "1,500 and 500,000 and #"),
        ("4821", "1111,4821,2222", "1111,#,2222"),
        ("8:50", "at 8:50, not 8:50:10 or 850", "at #, not 8:50:10 or 850"),
        ("Route 66", "7.Route 66", "7.#"),
        ("66 Route", "66 Route.7", "#.7"),
        ("303-555-0142", "1.+13035550142", "1.#"),
        ("Ann Lee", "AnnLee", "#"),
        ("123 456 a", "123456 a, 123 456 a", "123456 a, #"),
        ("abc", "\u00df abc e\u0301\u0323 x\u00bd", "\u00df # e\u0301\u0323 x\u00bd"),
        ("2024", "\u0662\u0660\u0662\u0664", "#"),
    ],
)
def test_a_mention_is_replaced_and_the_rest_stays_as_written(text, written, left):
    assert marked(text, written) == left
    assert Matcher([text], allow_short=True).is_in(written)


@pytest.mark.parametrize(
    ("text", "written", "near"),
    [
        ("Alice", "malice", True),
        ("Alice", "Alice2", True),
        ("Alice", "A l i c e", True),
        ("Alice", "Alise", False),
        ("Alice", "a formal icebreaker", False),
        ("Jose", "José", True),
        ("Ann A", "Anna", True),
        ("Acme Corp", "Acme -- Corp", True),
        ("Acme Corp", "Acme", False),
        ("ab_key_7Q2M", "[redacted]_7Q2M", True),
        ("Acme Corp", "Acme [redacted]", True),
        ("Acme Corp", "[redacted] Acme", False),
        ("राम", "रामायण", True),
        ("gate-28", "gate-28.5", True),
        ("gate-28", "gate-281", True),
        ("1415926", "3.1415926", True),
        ("555-0142", "95550142", True),
        ("303-555-0142", "30355501429", True),
        ("303-555-0142", "1.3035550142", True),
        ("303-555-0142", "303-555-0143", False),
        ("Acme Corp", "Acme was redacted", False),
        ("Acme Corp", "Acme redacted", False),
        ("Al Bo Cy", "[redacted] Bo Cy", False),
        ("Ann Lee", "Ann [redacted]", True),
        ("Ann Lee", "[redacted] Lee", True),
        ("Alice", "xa lice", False),
        ("Alice", "a licex", False),
        ("Alice", "xa lice, a lice", True),
        ("Acme Corp", "+44Acme Corp", True),
        ("1555 0142", "555 0142", True),
        ("10000000001", "70000000001", False),
    ],
)
def test_what_is_no_mention_may_be_a_near_miss(text, written, near):
    matcher = Matcher([text])
    assert (matcher.is_in(written), matcher.redacted(written), matcher.is_near(written)) == (False, written, near)
    assert matcher.could_be_in(written) or not near


@pytest.mark.parametrize(
    "spellings",
    [
        ["303-555-0142", "3035550142", "303.555.0142", "+1 (303) 555-0142", "+13035550142", "1-303-555-0142"],
        ["020 7946 0958", "+44 20 7946 0958", "0044 20 7946 0958", "442079460958", "+44 (0)20 7946 0958"],
        ["06 12 34 56 78", "+33 6 12 34 56 78", "0612345678"],
        ["555-0142", "5550142", "+354 555 0142"],
    ],
)
def test_any_spelling_of_a_long_number_finds_any_other(spellings):
    for text in spellings:
        for written in spellings:
            assert marked(text, f"call {written}.") == "call #.", (text, written)


def test_a_number_in_front_is_not_taken_for_a_country_code():
    assert marked("303-555-0142", "room 44 303-555-0142") == "room 44 #"


@pytest.mark.parametrize("text", ["Zq", "z-q", "C++", "987", "9.87", " Zq  "])
def test_a_short_text_needs_asking_for(text):
    with pytest.raises(InvalidInput, match="Text 2 is too short") as refusal:
        Matcher(["long enough", text])
    assert text not in everything_in(refusal.value)
    assert Matcher([text], allow_short=True).is_in(f"a {text} b")


@pytest.mark.parametrize("text", ["   ", "?!?", "\u0301"])
def test_a_text_without_letters_is_always_refused(text):
    with pytest.raises(InvalidInput, match="no letter or digit"):
        Matcher([text], allow_short=True)


def test_texts_that_overlap_leave_nothing_of_either():
    assert Matcher(["ab_key", "key-1234", "key"]).redacted("x ab_key-1234 y") == "x [redacted] y"


@pytest.mark.parametrize("texts", [["redacted"], ["Alice", "was redacted"], ["Alice", "Red Acted"]])
def test_the_marker_is_no_mention(texts):
    matcher = Matcher(texts)
    left = matcher.redacted("was Alice, redacted")
    assert "[***]" in left
    assert not matcher.is_in(left)


AWKWARD = st.text("aAb1 2.:_ßẞ\u0301\u0345\u0323ǰﬁ½ｶﾞ\u1100\u1161\u11a8山İ\u0b47\u0b3e\\nu%", max_size=12)


@given(AWKWARD, AWKWARD)
def test_a_mention_is_cut_out_exactly_whatever_surrounds_it(before, after):
    assert marked("Zoë Day", f"{before} ZOE\u0308_day {after}") == f"{before} # {after}"


@given(AWKWARD.filter(lambda text: folding.squeezed(folding.fold(text))), AWKWARD, AWKWARD)
def test_a_text_mentions_itself_and_a_second_pass_finds_nothing(text, before, after):
    matcher = Matcher([text], allow_short=True)
    assert matcher.is_in(text)
    assert not matcher.is_in(matcher.redacted(before + text + after))


def test_values_names_and_numbers_are_all_searched():
    matcher = Matcher(["Alice", "303-555-0142", "true", "null"])
    value = {"to Alice": [3035550142, 3035550142.0, 7, True, None, {"x": "hi alice"}]}
    clean = without_mentions(value, matcher)
    assert clean == {"to [redacted]": ["[redacted]", "[redacted]", 7, True, None, {"x": "hi [redacted]"}]}
    assert sum(map(matcher.is_in, texts_in(value))) == 4


@pytest.mark.parametrize(
    ("value", "texts"),
    [
        ("Al", ["Al"]),
        (b"Al \xff", ["Al \ufffd"]),
        ([None, True], []),
        ('["a\\tb", 1.0]', ["1", '["a\\tb", 1.0]', "a\tb"]),
    ],
)
def test_the_texts_of_a_value(value, texts):
    assert sorted(texts_in(value)) == texts


def test_the_sieve_lets_through_what_only_one_reading_shows():
    assert Matcher(["José"]).could_be_in(r"Jos\u00e9")


def test_null_is_no_mention_and_three_fields_are_not_merged_into_two():
    clean = without_mentions({"Ann": None, "Bob": 1}, Matcher(["Ann", "Bob", "None"]))
    assert clean == {"[redacted]": None, "[redacted] 2": 1}


def test_fields_are_never_merged():
    value = {"Alice": 1, "ALICE": 2, "[redacted]": 3, "Bob": 4}
    clean = without_mentions(value, Matcher(["Alice", "Bob", "3"], allow_short=True))
    assert clean == {"[redacted] 2": 1, "[redacted] 4": 2, "[redacted]": "[redacted]", "[redacted] 5": 4}


def test_json_inside_a_text_stays_json():
    inner = (
        '{"to": "Jos\\u00e9", "tel": 3035550142, "exact": 0.10000000000000000001, "deep": "[\\"a\\\\nJos\\\\u00e9\\"]"}'
    )
    clean = without_mentions(inner, Matcher(["José", "3035550142"]))
    assert json.loads(clean) == {"to": "[redacted]", "tel": "[redacted]", "exact": 0.1, "deep": '["a\\n[redacted]"]'}
    assert "0.10000000000000000001" in clean


@pytest.mark.parametrize(
    "text", ['{"a": "Jos\\u00e9", "a": 1}', "[" * 900 + '"José"' + "]" * 900, '["José", "\\ud800"]']
)
def test_json_that_decodes_badly_hides_nothing(text):
    assert "[redacted]" in without_mentions(text, Matcher(["José"]))


PERSON = {"a": {"b": 1, "c": 2}, "l": [{"b": 1, "c": 2}, {"b": 3}, 4], "x.y": {"z": 1}, "e\u0301": None}


@pytest.mark.parametrize(
    ("named", "changed"),
    [
        ("a.b", {"a": {"c": 2}}),
        (["a.b", ("a", "c"), "nothing"], {"a": {}}),
        (["l.b"], {"l": [{"c": 2}, {}, 4]}),
        (["l.1.b"], {"l": [{"b": 1, "c": 2}, {}, 4]}),
        ([("l", 0), ["l", 1]], {"l": [4]}),
        ([("x.y", "z")], {"x.y": {}}),
        (["x.y.z"], {"x.y": {}}),
    ],
)
def test_fields_are_named_by_their_path(named, changed):
    assert fields.without(PERSON, fields.fields(named)) == PERSON | changed


def test_a_field_is_found_however_its_accent_is_composed_and_even_if_null():
    assert list(fields.without(PERSON, fields.fields("é"))) == ["a", "l", "x.y"]


@pytest.mark.parametrize(
    ("named", "refused"),
    [(["a.b", "x.y.zz"], False), (["a.b", "A.C"], True), (["a.b", "q.a.c"], False), ("a.b", False)],
)
def test_only_a_missing_field_that_resembles_one_that_stays_is_a_slip(named, refused):
    wanted = fields.fields(named)
    with pytest.raises(InvalidInput, match="much like it") if refused else nullcontext():
        assert fields.refuse_slips(PERSON, fields.without(PERSON, wanted), wanted) is None


def test_a_dot_means_nesting_first():
    both = {"a.b": 1, "a": {"b": 2}}
    assert fields.without(both, fields.fields("a.b")) == {"a.b": 1, "a": {}}
    assert fields.without(both, fields.fields([("a.b",)])) == {"a": {"b": 2}}


@pytest.mark.parametrize("named", ["b", "A", "a.b.c", "l.9", [("a.b",)]])
def test_a_path_that_leads_nowhere_removes_nothing(named):
    assert fields.without(PERSON, fields.fields(named)) is None


@pytest.mark.parametrize(
    "named",
    [
        [],
        "",
        "secret..x",
        ["secret."],
        [()],
        [("secret", -1)],
        [5],
        [("secret", 1.5)],
        [("secret", True)],
        [("secret", None)],
        ["secret"] * 1001,
        [("secret", "\ud800")],
        None,
        {"secret": 1},
        "secret." * 200,
        "secret\ud800",
    ],
)
def test_a_bad_path_is_refused_without_repeating_it(named):
    with pytest.raises(InvalidInput) as refusal:
        fields.fields(named)
    assert "secret" not in everything_in(refusal.value)
