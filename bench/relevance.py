"""How well each way of searching finds the answers to the questions of the Perl and Python FAQs.

A question is a query, and what its authors wrote under it is relevant. The data is by Tom Christiansen,
Nathan Torkington and the other perlfaq authors, and by the Python Software Foundation's contributors.
On Debian 12:

    apt-get download perl-doc python3.11-doc
    for package in *.deb; do dpkg -x "$package" faq; done
    python bench/relevance.py faq

Three constants of the ranking were chosen with this data in view. Tune no more on it, or it stops measuring anything.
"""

import argparse
import random
import re
import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np

import unghost
from unghost.store.search import local_model, words

TOP = 10
SHORTEST = 8  # In words. It leaves out "See the next question." and bylines.
RRF_K, RRF_DEPTH = 60, 100
RESAMPLES = 10_000

HEADINGS = {
    "perlfaq[1-9].pod": re.compile(r"^=head\d (.+(?:\n.+)*)\n", re.MULTILINE),
    "faq/*.rst.txt": re.compile(r"^(\S.*)\n[-=]{4,}\n", re.MULTILINE),
}
MARKUP = re.compile(r"^=\w+.*|^\.\. .*|\bX<[^>]*>|\b[BCEFILS](?=<)|:[a-z:]+:(?=`)", re.MULTILINE)

KEYWORDS, FUSED = "keywords, as shipped", "both, as shipped"
BASELINES = {
    KEYWORDS: None,
    "keywords, keeping stop words": KEYWORDS,
    "keywords, without stemming": KEYWORDS,
    "vectors": KEYWORDS,
    FUSED: KEYWORDS,
    "both, by reciprocal rank fusion": FUSED,
}


def questions(folder):
    for pattern, heading in HEADINGS.items():
        for path in sorted(folder.rglob(pattern)):
            _, *parts = heading.split(path.read_text(encoding="utf-8"))
            for title, body in zip(parts[::2], parts[1::2], strict=True):
                if "?" in title:
                    yield " ".join(MARKUP.sub("", title).split()), MARKUP.sub("", body)


def whole(answer):
    return [answer]


def paragraphs(answer):
    """Indented ones are code."""
    return [each for each in re.split(r"\n\s*\n", answer.strip("\n")) if not each[:1].isspace()]


def collection(pairs, cut):
    """Texts by key, and each query's relevant keys. Neither a key nor its place in a tie gives an answer away."""
    pieces = [(query, " ".join(text.split())) for query, answer in pairs for text in cut(answer)]
    pieces = [(query, text) for query, text in pieces if len(text.split()) >= SHORTEST]
    random.Random(0).shuffle(pieces)
    texts, relevant = {}, {}
    for number, (query, text) in enumerate(pieces):
        texts[f"r{number}"] = text
        relevant.setdefault(query, set()).add(f"r{number}")
    return texts, relevant


def found(home, searches):
    with unghost.open(home) as memory:
        return [[hit.key for hit in memory.search(**search, limit=RRF_DEPTH)] for search in searches]


def by_reciprocal_rank(*rankings):
    scores = Counter()
    for ranking in rankings:
        scores.update({key: 1 / (RRF_K + rank) for rank, key in enumerate(ranking, 1)})
    return [key for key, _ in scores.most_common()]


def rankings(home, queries, vectors):
    """In the order of BASELINES."""
    by_words = [{"query": query} for query in queries]
    keywords, meaning = found(home, by_words), found(home, [{"vector": vector} for vector in vectors])
    with patch.object(words, "STOP_WORDS", frozenset()):
        unstopped = found(home, by_words)
    with patch.object(words, "stems", lambda plain, language="": list(plain)):
        unstemmed = found(home, by_words)
    assert unstopped != keywords != unstemmed, "A patch had no effect."
    fused = found(home, [{"query": query, "vector": vector} for query, vector in zip(queries, vectors, strict=True)])
    return keywords, unstopped, unstemmed, meaning, fused, list(map(by_reciprocal_rank, keywords, meaning))


def measures(ranking, relevant):
    """nDCG and recall."""
    discounts = 1 / np.log2(np.arange(TOP) + 2)
    hits = [rank for rank, key in enumerate(ranking[:TOP]) if key in relevant]
    return discounts[hits].sum() / discounts[: len(relevant)].sum(), len(hits) / len(relevant)


def difference(ours, theirs):
    """With a 95% interval, from resampling the queries."""
    paired = ours - theirs
    means = np.random.default_rng(0).choice(paired, (RESAMPLES, len(paired))).mean(axis=1)
    low, high = np.percentile(means, [2.5, 97.5])
    return f"{paired.mean():+.3f} ({low:+.3f} to {high:+.3f})"


def report(title, texts, relevant, embed):
    with tempfile.TemporaryDirectory() as folder:
        with unghost.open(Path(folder) / "home", embed=embed) as memory:
            memory.write_many([{"key": key, "value": text} for key, text in texts.items()])
        ranked = rankings(Path(folder) / "home", list(relevant), embed(list(relevant)))
    scores = {
        name: np.array(list(map(measures, each, relevant.values()))).T
        for name, each in zip(BASELINES, ranked, strict=True)
    }
    length = np.median([len(text.split()) for text in texts.values()])
    print(f"\n{title}: {len(texts):,} records with a median of {length:.0f} words, {len(relevant)} queries.\n")
    print(f"| search | nDCG@{TOP} | recall@{TOP} | against | nDCG difference | recall difference |")
    print("|---" * 6 + "|")
    for name, baseline in BASELINES.items():
        versus = [baseline.split(",")[0], *map(difference, scores[name], scores[baseline])] if baseline else [""] * 3
        print("|", " | ".join([name, *(f"{each.mean():.3f}" for each in scores[name]), *versus]), "|")
    print(f"\nnDCG of both against vectors alone: {difference(scores[FUSED][0], scores['vectors'][0])}.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with perlfaq1.pod to perlfaq9.pod and faq/*.rst.txt below it")
    parser.add_argument("--model", type=Path, help="a model's folder, in place of the built-in one")
    options = parser.parse_args()
    pairs = list(questions(options.data))
    if not pairs:
        parser.error("there is no FAQ in that folder; --help says where to get them")
    embed = local_model.load(options.model)
    report("Paragraphs", *collection(pairs, paragraphs), embed)
    report("Whole answers", *collection(pairs, whole), embed)


if __name__ == "__main__":
    main()
