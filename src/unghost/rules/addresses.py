"""Email addresses and hosts, which match whole, and IP addresses, which match by their parts. Texts are folded."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from ipaddress import IPv4Address, IPv6Address, ip_address
from itertools import product

from unghost.rules import folding
from unghost.rules.folding import NAME_HYPHEN, SEPARATORS, Span
from unghost.rules.wanted import ENDS_TOKEN, LETTER, STARTS_TOKEN, Wanted, between

_DOMAIN = rf"(?:(?:[^{SEPARATORS}]|-)++\.)+(?:xn--[a-z0-9-]+|[^{SEPARATORS}0-9]{{2,}})"
_EMAIL = re.compile(rf"<?(?:mailto:)?((?:[^{SEPARATORS}]|[-._+'%=&])++@{_DOMAIN})[>.]?")
_HOST = re.compile(rf"(?:www\.)?({_DOMAIN})\.?")
# Two words around a dot are as often a person, such as john.doe. A host ends in two letters or in one of these.
_ENDINGS = "app biz cloud com dev edu example gov info int internal lan local mil net org shop site test xyz"
_SIGNS = {
    ".": r"(?:\.|\[\.\])",
    "-": f"[-{NAME_HYPHEN}]",
    "\0": r" ?[\[({]at[\])}] ?",  # These two stand for a sign that is written as a word.
    "\1": r" ?[\[({]dot[\])}] ?",
}
_STARTS_HOST = re.compile(rf"(?<!{LETTER})(?<!{LETTER}[-.{NAME_HYPHEN}])")
_ENDS_HOST = re.compile(rf"(?![-.{NAME_HYPHEN}]?{LETTER})")
_STARTS_MAILBOX = re.compile(rf"(?<!{LETTER})(?<!{LETTER}[-._+'{NAME_HYPHEN}])(?<!{LETTER}(?:--|__))")
_IPV6_LIKE = re.compile(rf"(?<!{LETTER})[0-9a-f:]{{2,39}}+(?:(?:\.[0-9]{{1,3}}){{3}})?(?!{LETTER})")


def parsed(text: str) -> list[Wanted]:
    """Return the forms in which to look for a text that is an address, or none."""
    text = text.replace(NAME_HYPHEN, "-")
    with suppress(ValueError):
        address = ip_address(re.sub(r"(?<![^.])0+(?=[0-9]+(?:\.|$))", "", text.strip("[]")))
        return [_IPv4(str(address))] if isinstance(address, IPv4Address) else [_IPv6(text.strip("[]").split("%")[0])]
    if email := _EMAIL.fullmatch(text):
        mailbox, _, domain = email[1].rpartition("@")
        return [_Email(f"{mailbox}@{each}") for each in _domains(domain)]
    if host := _HOST.fullmatch(text):
        ending = host[1].rpartition(".")[2]
        if len(ending) == 2 or ending in _ENDINGS.split() or ending.startswith("xn--") or text.startswith("www."):
            return [_Host(each) for each in _domains(host[1])]
    return []


def _domains(domain: str) -> list[str]:
    """Return a domain as given, in Punycode and in its own script."""
    forms = [domain]
    with suppress(UnicodeError):
        encoded = domain.encode("idna")
        forms += [encoded.decode(), folding.fold(encoded.decode("idna"))]
    return list(dict.fromkeys(forms))


def _pattern(address: str) -> str:
    return "".join(_SIGNS.get(each) or re.escape(each) for each in address)


class _Host(Wanted):
    """A host's name. One below it, or with a longer ending, is another host."""

    def spans(self, folded: str) -> Iterator[Span]:
        return between(_STARTS_HOST, self._exact, _ENDS_HOST, folded)

    @cached_property
    def _exact(self) -> re.Pattern[str]:
        return re.compile(rf"(?:www\.)?{_pattern(self.text)}")


class _Email(Wanted):
    unmistakable = True

    def needles(self) -> set[str]:
        return {folding.squeezed(each.replace("\0", "at").replace("\1", "dot")) for each in self._disguises}

    def hints(self) -> set[str]:
        return {folding.squeezed(re.split("[+@]", self.text)[0])} - {""}

    def spans(self, folded: str) -> Iterator[Span]:
        return between(_STARTS_MAILBOX, self._exact, _ENDS_HOST, folded)

    def is_near(self, folded: str) -> bool:
        return super().is_near(folded) or bool(self._variant.search(folded))

    @cached_property
    def _exact(self) -> re.Pattern[str]:
        return re.compile("|".join(map(_pattern, sorted(self._disguises))))

    @cached_property
    def _disguises(self) -> set[str]:
        """The address as it is, and as in ann [at] example [dot] com."""
        mailbox, _, domain = self.text.partition("@")
        dotted = domain.replace(".", "\1")
        return {self.text, f"{mailbox}\0{domain}", f"{mailbox}\0{dotted}", f"{mailbox}\0{dotted}".replace(".", "\1")}

    @cached_property
    def _variant(self) -> re.Pattern[str]:
        """The pattern for near misses such as ann+shop@example.com and ann at example dot com."""
        mailbox, _, domain = self.text.partition("@")
        spelt = "(?:\\.| dot )".join(map(_pattern, domain.split(".")))
        return re.compile(rf"{_pattern(mailbox.partition('+')[0] or mailbox)}(?:\+[^@\s]{{1,64}}+)?(?:@| at ){spelt}")


class _IPv4(Wanted):
    unmistakable = True

    def needles(self) -> set[str]:
        paddings = [{part.zfill(width) for width in (1, 2, 3)} for part in self.tokens]
        return set(map("".join, product(*paddings)))

    def spans(self, folded: str) -> Iterator[Span]:
        return between(STARTS_TOKEN, self._exact, ENDS_TOKEN, folded)

    @cached_property
    def _exact(self) -> re.Pattern[str]:
        """The pattern for the address with dots, or as a host's name or a log has it: ip-10-0-0-7, 10[.]0[.]0[.]7."""
        parts = [f"0{{0,{3 - len(part)}}}{part}" for part in self.tokens]
        forms = (rf"(?<![0-9]{sign}){sign.join(parts)}(?!{sign}[0-9])" for sign in (r"\.", "-", "_", r"\[\.\]"))
        return re.compile("|".join(forms))


class _IPv6(Wanted):
    unmistakable = True

    def needles(self) -> set[str]:
        """Return its longest group, which no short form leaves out. The last two may be written as IPv4."""
        groups = [f"{int(self._address) >> shift & 0xFFFF:x}".lstrip("0") for shift in range(0, 128, 16)]
        longest = max(groups[2:], key=len) or max(groups, key=len)
        return {longest.zfill(width) for width in range(1, 5)} | {
            self.letters,
            "".join(map(str, self._address.packed[-4:])),
        }

    def spans(self, folded: str) -> Iterator[Span]:
        for found in _IPV6_LIKE.finditer(folded):
            start, end = found.span()
            # A colon may come before it or after it, as in `from:ADDRESS: refused`.
            for span in {(start + first, end - last) for first in (0, 1) for last in (0, 1)}:
                if set(folded[start : span[0]] + folded[span[1] : end]) <= {":"} and self._is(folded[slice(*span)]):
                    yield span

    def _is(self, written: str) -> bool:
        with suppress(ValueError):
            return written.count(":") > 1 and IPv6Address(written) == self._address
        return False

    @cached_property
    def _address(self) -> IPv6Address:
        return IPv6Address(self.text)
