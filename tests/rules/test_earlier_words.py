"""The filter of earlier versions never denies a mention, and seldom claims one that was not there."""

import json
import random
from hashlib import sha256
from itertools import pairwise

import pytest

from unghost.rules import earlier_words
from unghost.rules.earlier_words import UNCHANGED, UNKNOWN, Question, after_update
from unghost.rules.mentions import Matcher
from unghost.rules.redaction import texts_in
from unghost.store.drafts import encode_value

from support.mentions import KINDS, sentence, word

STRANGERS = ["Zelda Nobody", "Ann", "zelda@example.com", "+1 303 555 0142", "DE89370400440532013000", "王伟"]
# What the matcher's rules and the filter's cuts turn on.
BITS = [
    *' "\\%&;,.-_/\n+(0123ab½王伟김яİßか\u00ad\u200b\u0301\u0345\u1100\u1161\uff9e',
    "\\n",
    "\\u0061",
    "%20",
    "&#97;",
]


def filter_after(versions):
    earlier, encoded = UNCHANGED, [encode_value(version) for version in versions]
    for old, new in pairwise(encoded):
        earlier = earlier if old == new else after_update(earlier, old, new)
    return earlier, encoded[-1]


def suspected(texts, versions):
    kept = filter_after(versions)
    return [text for text in texts if Question(Matcher([text], allow_short=True).needles).perhaps(*kept)]


def prose(chance, words):
    return " ".join(word(chance) for _ in range(words))


def wrapped(chance, text):
    shapes = [
        text,
        text.split("the"),
        {"note": text},
        {text: 1},
        json.dumps([text]),
        json.dumps({"a": json.dumps([text])}),
    ]
    return chance.choice(shapes)


@pytest.mark.parametrize("kind", KINDS)
def test_it_never_denies_a_spelling_that_the_matcher_finds(kind):
    for seed in range(8):
        chance = random.Random(seed)
        asked, spellings, look_alikes = KINDS[kind](chance)
        question = Question(Matcher([chance.choice(asked)]).needles)
        for written in asked + spellings:
            frame = f"{prose(chance, 60)} {sentence(chance, 'more')} {prose(chance, 60)}"
            at = chance.randrange(len(written))
            later = chance.choice(["", chance.choice(look_alikes), written[:at], f"{written[:at]}x{written[at:]}"])
            shape = chance.random()
            texts = [frame.replace("@@", each) for each in ("before", written, later, "gone")]
            versions = [wrapped(random.Random(shape), text) for text in texts]
            for history in (versions[:3], versions):
                earlier, value = filter_after(history)
                assert earlier != UNKNOWN
                assert question.perhaps(earlier, value), (written, later)


def test_it_never_denies_a_mention_in_an_awkward_text_after_any_edits(thorough):
    """The texts to forget are cut from the first version, so whatever the matcher comes to accept is tried."""
    found = 0
    for seed in range(20_000 if thorough else 400):
        chance = random.Random(seed)
        bits = chance.choices([*BITS, " the ", " Ann", " 5550142"], k=chance.choice([12, 60, 250]))
        places = [chance.randrange(len(bits)) for _ in range(3)]
        texts = ["".join(bits[max(at - chance.randrange(5), 0) : at + chance.randrange(1, 6)]) for at in places]
        edits = ["".join(bits)]
        for at in places:
            bits[at] = chance.choice(["", "x", "7", *BITS])
            edits += ["".join(bits)] * chance.randrange(2)
        versions = [wrapped(random.Random(seed), each) for each in [*edits, "".join(bits)]]
        earlier, value = filter_after(versions)
        if earlier in (UNCHANGED, UNKNOWN):
            continue
        for matcher in (Matcher([text], allow_short=True) for text in texts if set(text) & set("ab12王")):
            if any(map(matcher.is_in, texts_in(versions[0]))):
                found += 1
                assert Question(matcher.needles).perhaps(earlier, value), seed
    assert found > 50


def test_words_are_stored_as_in_format_1():
    """If this fails, filters on disk no longer mean what the code takes them to mean. Raise `FORMAT`."""
    letters = [chr(code) for code in (*range(0x250), *range(0x391, 0x3A2), *range(0x2000, 0x2065), 0xFEFF, 0xFF21)]
    words, numbers = earlier_words._pieces(encode_value(["".join(BITS), *(f"a{each}b 1{each}2" for each in letters)]))
    digest = sha256(b",".join([*sorted(set(words)), *sorted(set(numbers))])).hexdigest()[:16]
    assert (earlier_words.FORMAT, digest) == (1, "ac05bce577db9e69")


def test_a_filter_of_another_format_counts_as_none(monkeypatch):
    earlier, value = filter_after(["tea", "coffee"])
    assert not Question(["zelda"]).perhaps(earlier, value)
    monkeypatch.setattr(earlier_words, "FORMAT", 2)
    assert Question(["zelda"]).perhaps(earlier, value)
    assert after_update(earlier, value, b'"milk"') == UNKNOWN


def test_hundreds_of_updates_neither_hide_a_name_nor_accuse_a_stranger():
    chance = random.Random(0)
    vocabulary = [word(chance) for _ in range(500)]
    versions = [{"turn": turn, "text": " ".join(chance.choices(vocabulary, k=30))} for turn in range(600)]
    versions[1]["text"] += " Odile Marchetti"
    assert suspected(["Odile Marchetti", *STRANGERS], versions) == ["Odile Marchetti"]


def test_too_many_numbers_leave_the_words_known():
    versions = [{"seen": 1_800_000_000 + 7 * second} for second in range(1100)]
    assert suspected(["Zelda Nobody", "303 555 0142"], versions) == ["303 555 0142"]
    assert len(filter_after(versions)[0]) < 1000


def test_too_many_words_make_every_name_a_suspect():
    chance = random.Random(0)
    assert suspected(["Zelda Nobody"], [prose(chance, 50) for _ in range(30)]) == ["Zelda Nobody"]


@pytest.mark.parametrize("filler", ["lorem ipsum ", "съешь ещё ", "今天天气很好。"])
def test_a_small_change_to_a_large_text_is_followed(filler):
    body = filler * 3000
    versions = [f"Odile {body} 303 555 0199 {body}", f"{body} 303 555 0199 {body}", f"{body} none {body}"]
    assert suspected(["Odile", "3035550199", *STRANGERS], versions) == ["Odile", "3035550199"]


def test_changes_to_fields_far_apart_are_followed():
    between = {f"field {number}": prose(random.Random(number), 10) for number in range(40)}
    versions = [{"by": by, **between, "tel": tel} for by, tel in [("Odile", "303 555 0199"), ("Ilse", None)]]
    assert suspected(["Odile", "3035550199", *STRANGERS], versions) == ["Odile", "3035550199"]


def test_a_large_value_that_is_all_new_is_given_up():
    chance = random.Random(0)
    assert filter_after([prose(chance, 1000), "short", "shorter"])[0] == UNKNOWN
