"""Invented texts of each kind: those that one may ask to forget, further spellings of them, and look-alikes."""

import unicodedata
from datetime import date, timedelta
from string import ascii_lowercase, ascii_uppercase
from urllib.parse import quote

FIRST = ["Ann", "Odile", "José", "Søren", "Ayşe", "Zoë", "Иван", "Οδυσσέας", "Kwame", "Łucja"]
LAST = ["Lee", "O'Brien", "Y\u0131lmaz", "Müller", "Nguyễn", "Петров", "Marchetti", "Strauß"]
FRAMES = ["@@", "Not %s but @@.", "(@@), unlike %s", 'said "@@"; %s too', "%s or\n@@\n", "<b>@@</b> & %s!", "%s | @@?"]


def sentence(chance, other):
    """Return a text that has `other` in it, and @@ in the place for a mention."""
    return chance.choice(FRAMES).replace("%s", other)


def digits(chance, count):
    return "".join(chance.choices("0123456789", k=count))


def word(chance):
    return "".join(chance.choices(ascii_lowercase, k=chance.randint(3, 8)))


def grouped(text, size, sign):
    return sign.join(text[at : at + size] for at in range(0, len(text), size))


def changed(text):
    """Return a number with another last digit."""
    return text[:-1] + str((int(text[-1]) + 1) % 10)


def email(chance):
    mailbox = chance.choice(["{}", "{}.{}", "{}_{}7", "{}-{}"]).format(word(chance), word(chance))
    domain = f"{word(chance)}.{chance.choice(['com', 'co.uk', 'example'])}"
    plain = f"{mailbox}@{domain}"
    spellings = [quote(plain), plain.replace("@", "&#64;"), plain.replace("@", "\uff20"), plain.replace("@", " [at] ")]
    look_alikes = [f"mary{sign}{plain}" for sign in ("", ".", "-", "_", "+", "'")]
    look_alikes += [
        f"{plain}.au",
        f"{plain}s",
        f"{mailbox}@mail.{domain}",
        f"{mailbox}2@{domain}",
        f"{mailbox}.{domain}",
    ]
    return [plain, plain.upper(), plain.title()], spellings, look_alikes


def british_phone(chance):
    a, b = "7" + digits(chance, 3), digits(chance, 4)
    asked = [f"+44 20 {a} {b}", f"+4420{a}{b}", f"020 {a} {b}", f"0044 20 {a} {b}", f"+44 (0)20 {a} {b}"]
    spellings = [f"(020) {a}-{b}", f"020{a}{b}", f"4420{a}{b}", f"+44\u00a020\u00a0{a}\u2011{b}", f"011 44 20 {a} {b}"]
    american = f"20{a[0]}-{a[1:]}-{b}"
    look_alikes = [f"+1 {american}", american, f"1-{american}", f"+120{a}{b}", f"0121 {a[1:]} {b}", changed(asked[2])]
    return asked, spellings, look_alikes


def american_phone(chance):
    area, a, b = chance.choice(["303", "207", "415"]), "9" + digits(chance, 2), digits(chance, 4)
    asked = [f"+1 {area} {a} {b}", f"{area}-{a}-{b}", f"({area}) {a}-{b}", f"1-{area}-{a}-{b}", f"+1{area}{a}{b}"]
    spellings = [f"{area}.{a}.{b}", f"{area}{a}{b}", f"+1 ({area}) {a} {b}", f"%2B1{area}{a}{b}", f"001 {area} {a} {b}"]
    british = f"{area[:2]} {area[2]}{a} {b}"
    look_alikes = [
        f"+44 {british}",
        f"0{british}",
        f"212-{a}-{b}",
        f"{area}{a}{b}7",
        f"0.{area}{a}{b}",
        changed(asked[0]),
    ]
    return asked, spellings, look_alikes


def french_phone(chance):
    rest = digits(chance, 8)
    asked = [f"+33 6 {grouped(rest, 2, ' ')}", f"06 {grouped(rest, 2, ' ')}", f"+336{rest}"]
    return asked, [f"06.{grouped(rest, 2, '.')}", f"06{rest}"], [f"07 {grouped(rest, 2, ' ')}", changed(asked[0])]


def account(chance):
    bank = "".join(chance.choices(ascii_uppercase, k=4))
    plain = chance.choice(
        [f"DE{digits(chance, 20)}", f"GB{digits(chance, 2)}{bank}{digits(chance, 14)}", "4" + digits(chance, 15)]
    )
    asked = [plain, grouped(plain, 4, " "), grouped(plain, 4, "-")]
    spellings = [plain.lower(), grouped(plain, 4, "\u202f"), grouped(plain, 5, " "), grouped(plain, 4, "%20")]
    look_alikes = [changed(plain), changed(asked[1]), f"{plain}1", f"9{plain}", f"{asked[2]}-1234", f"FR76 {asked[1]}"]
    return asked, spellings, look_alikes


def birthday(chance):
    day = date(1950, 1, 1) + timedelta(chance.randrange(25_000))
    y, m, d = day.year, day.month, day.day
    asked = [day.isoformat(), f"{day:%B} {d}, {y}", f"{d} {day:%b} {y}", f"{y}/{m}/{d}"]
    spellings = [f"{day:%Y.%m.%d}", f"{day:%Y%m%d}", f"{day:%d-%b-%Y}".upper(), f"{y}年{m}月{d}日"]
    look_alikes = [(day + timedelta(1)).isoformat(), f"{day:%B} {d}1, {y}", f"1{d:02} {day:%b} {y}", f"{day}9"]
    if d > 12:
        asked += [f"{d}/{m}/{y}", f"{day:%m/%d/%Y}", f"{day:%d.%m.%Y}"]
        look_alikes += [f"{str(d)[0]}/{str(d)[1]}{m}/{y}"] * (d != 22 or m != 2)
    elif d != m:
        look_alikes += [f"{y}-{d:02}-{m:02}", f"{d}/{m}/{y}", f"{m}/{d}/{y}"]
    return asked, spellings, look_alikes


def ip_address(chance):
    a, b, c, d = chance.randint(1, 223), chance.randint(0, 255), chance.randint(1, 2), chance.randint(10, 25)
    plain, moved = f"{a}.{b}.{c}.{d}", f"{a}.{b}.{c}{d // 10}.{d % 10}"
    padded = f"{a:03}.{b:03}.{c:03}.{d:03}"
    return [plain, padded], [plain.replace(".", "-")], [moved, f"{plain}1", f"1{plain}", f"{plain}.5", f"7.{plain}"]


def name(chance):
    first, last = chance.choice(FIRST), chance.choice(LAST)
    plain = f"{first} {last}"
    spellings = [
        unicodedata.normalize("NFD", plain),
        plain.encode("ascii", "xmlcharrefreplace").decode().replace("'", "&#39;"),
        plain.encode("ascii", "backslashreplace").decode().replace("\\x", "\\u00"),
        quote(plain),
        f"{first}_{last}".lower(),
        f"{first[:2]}\u00ad{first[2:]}\u00a0{last[:2]}\u200b{last[2:]}",
    ]
    look_alikes = [
        f"Jo{plain.lower()}",
        f"{plain}son",
        f"Mary-{plain}",
        f"{first} Roux",
        f"{first}, {last[-3:]}x and Bob",
    ]
    return [plain, plain.upper()], spellings, look_alikes


KINDS = {
    each.__name__: each
    for each in (email, british_phone, american_phone, french_phone, account, birthday, ip_address, name)
}
