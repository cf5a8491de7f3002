"""Conversations of a real graph, with every way to forget in them, reopenings and backups.

Each message has a word that may be forgotten and a number of its own. After each rule the threads must read as the
model's lists do. The thief, with every row that ever was, must find no message that went, and no backup may have lost
one that stays.
"""

import itertools
import json
import re
import shutil
from collections import Counter

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from langchain_core.messages import RemoveMessage
from langchain_core.tools import tool

import unghost
from unghost.integrations.langgraph import forget_tools

from support import Clock, copy_of
from support.graphs import Agent, call, config, decoded, is_paired, user_of
from support.model.thief import Thief

OWNERS = {"first": "alice", "second": "alice", "his": "bob"}
SAID = re.compile(r"n\d+ (?:alder|birch|\[redacted\])")

threads, people, words = (st.sampled_from(each) for each in ([*OWNERS], ["alice", "bob"], ["alder", "birch"]))
durabilities, picks = st.sampled_from(["sync", "async", "exit"]), st.integers(0, 30)

counts = Counter()  # Over all runs.


@tool
def look_up(what: str) -> str:
    """Look something up."""
    return "Found."


def at(thread):
    return config(thread, OWNERS[thread])


class Conversations(RuleBasedStateMachine):
    counts = counts

    def __init__(self, folder):
        super().__init__()
        self.folder, self.home, self.clock, self.serial = folder, folder / "home", Clock(), itertools.count()
        self._open()
        self.thief, self.copies = Thief(self.home), []
        self.said = {thread: [] for thread in OWNERS}  # What each thread shows now.
        self.ever = {}  # The thread of each text that was stored, also if only a history or a backup has it.
        self.gone, self.may_go, self.seen = set(), set(), set()

    def _open(self):
        self.memory = unghost.open(self.home, clock=self.clock)
        self.agent = Agent(self.memory, [look_up, *forget_tools(self.memory, subjects=user_of)])

    def teardown(self):
        self.memory.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    @initialize(turns=st.tuples(words, words, words))
    def start(self, turns):
        for thread, word in zip(OWNERS, turns, strict=True):
            self.say(thread, word, "alder", False, "sync")
        self.copy_the_data()

    # Talking

    def _text(self, thread, word):
        text = f"n{next(self.serial)} {word}"
        self.said[thread].append(text)
        self.ever[text] = thread
        return text

    @rule(thread=threads, asked=words, answered=words, with_a_tool=st.booleans(), durability=durabilities)
    def say(self, thread, asked, answered, with_a_tool, durability):
        question = self._text(thread, asked)
        calls = [call("look_up", what=self._text(thread, asked))] if with_a_tool else []
        self.agent.say(question, *calls, self._text(thread, answered), at=at(thread), durability=durability)

    @rule(thread=threads)
    def trim(self, thread):
        """The first message leaves the state, and stays in the history."""
        first = self.agent.messages(at(thread))[:1]
        if first and first[0].type == "human":
            self.agent.graph.update_state(at(thread), {"messages": [RemoveMessage(first[0].id)]}, as_node="tools")
            self.said[thread] = [text for text in self.said[thread] if text != first[0].content]

    # Forgetting

    def _stored(self, person):
        """What the live data has of a person's. A forget of a text looks in no older or newer copy."""
        self.thief.look()
        live = (self.thief.recovered.get(row) for row, current in self.thief.current.items() if current)
        return {text for text in self._texts(filter(None, live)) if OWNERS[self.ever[text]] == person}

    def _take(self, texts, edited=lambda text: None):
        self.gone |= texts
        self.ever |= {edited(text): self.ever[text] for text in texts if edited(text)}
        for thread, said in self.said.items():
            self.said[thread] = list(filter(None, (edited(text) if text in texts else text for text in said)))

    @rule(person=people, word=words, redact=st.booleans())
    def forget_mentions(self, person, word, redact):
        mentions = {text for text in self._stored(person) if word in text}
        receipt = self.memory.forget_mentions(word, subject=person, redact=redact)
        assert receipt.status == ("erased" if mentions else "absent")
        self._take(mentions, lambda text: text.replace(word, "[redacted]") if redact else None)

    @rule(person=people, which=picks)
    def forget_about(self, person, which):
        stored = sorted(self._stored(person))
        chosen, shown = {text for text in stored[which % 3 :: 3][:2] if "[" not in text}, []

        def judge(description, batch):
            shown.extend(SAID.findall(" ".join(each.text for each in batch)))
            return [each for each in batch if chosen.intersection(SAID.findall(each.text))]

        receipt = self.memory.forget_about(" ".join(chosen) or "nothing", subject=person, judge=judge)
        assert chosen <= set(shown) <= set(stored)
        assert receipt.status == ("erased" if chosen else "absent")
        self._take(chosen)

    @rule(thread=threads, which=picks, durability=durabilities)
    def ask_the_agent(self, thread, which, durability):
        """The request, the tools' arguments and results and the answer all quote what is to go."""
        if not (stored := sorted(text for text in self._stored(OWNERS[thread]) if "[" not in text)):
            return
        text = stored[which % len(stored)]

        def choose(found):
            ids = [each["id"] for each in found["candidates"] if text in SAID.findall(each["text"])]
            return call("memory_forget_found", ids=ids)

        script = [call("memory_find", description=text), choose, lambda outcome: f"{outcome['status']}: {text}"]
        answer = self.agent.say(f"Forget {text}.", *script, at=at(thread), durability=durability)
        assert answer == f"erased: {text}"
        self._take({text})

    @rule(person=people)
    def forget_subject(self, person):
        assert self.memory.forget_subject(person).complete
        self._take({text for text, thread in self.ever.items() if OWNERS[thread] == person})

    @rule(thread=threads)
    def delete_thread(self, thread):
        self.agent.saver.delete_thread(thread)
        self._take({text for text, own in self.ever.items() if own == thread})

    @rule(thread=threads)
    def prune(self, thread):
        self.agent.saver.prune([thread])
        self.may_go |= {text for text, own in self.ever.items() if own == thread} - set(self.said[thread])

    # The home

    @rule()
    def reopen(self):
        self.memory.close()
        self._open()

    @rule()
    def copy_the_data(self):
        self.copies.append(copy_of(self.home / "data"))

    @precondition(lambda self: self.copies)
    @rule(which=picks)
    def read_a_copy(self, which):
        """Whatever has gone from a backup since, its threads load and go on. It is tried in another home."""
        other = self.folder / f"restored-{next(self.serial)}"
        shutil.copytree(self.copies[which % len(self.copies)], other / "data")
        shutil.copytree(self.home / "keys", other / "keys")
        with unghost.open(other, clock=self.clock) as restored:
            agent = Agent(restored)
            for thread in OWNERS:
                agent.say("Hello?", at=at(thread))
                assert is_paired(messages := agent.messages(at(thread)))
                assert self.gone.isdisjoint(self._shown(messages))

    # Looking

    def _texts(self, payloads):
        own = (json.loads(payload["value"]) for payload in payloads)
        return set(SAID.findall(decoded(list(own)).decode(errors="replace")))

    def _shown(self, messages):
        return SAID.findall(repr([(each.content, getattr(each, "tool_calls", None)) for each in messages]))

    @invariant()
    def all_is_as_promised(self):
        self.counts["steps"] += 1
        for thread, said in self.said.items():
            messages = self.agent.messages(at(thread))
            assert self._shown(messages) == said
            assert is_paired(messages)
        self.thief.look()
        assert self.gone.isdisjoint(self._texts(self.thief.recovered.values()))
        staying = self.ever.keys() - self.gone - self.may_go
        for row, payload in self.thief.recovered.items():
            self.seen.update((row, text) for text in self._texts([payload]) if payload["key"].startswith("message/"))
        lost = [(text, row.version) for row, text in self.seen if text in staying and row not in self.thief.recovered]
        assert not lost, lost
