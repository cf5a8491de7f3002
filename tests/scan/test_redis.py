import random

import pytest

from unghost.scan.formats import redis
from unghost.scan.model import Names, Unreadable
from unghost.scan.scanner import scan

from support.stores.redis import Server, until

NUMBERS = [7, 100, -100, 4000, -4000, 30_000, -8_000_000, 2_000_000_001, -15_551_234_567]


def squeezable(label):
    return f"{label} is here, {label} is here, here, here"


def decoded(path):
    return b"".join(piece.data for piece in redis.decode(path) if not isinstance(piece, Names))


def fill(client):
    """Every type in each of its encodings. Returns the texts, which compression or an integer encoding hides."""
    texts = []

    def text(label):
        texts.append(squeezable(label))
        return texts[-1]

    def number():
        texts.append(str(1_555_123_000 + len(texts)))
        return texts[-1]

    client.set(text("key"), text("string"), ex=1000)
    client.set("number", number())
    client.sadd("integers", number(), 2**40)
    for size, padding in (("small", []), ("big", [f"padding {n}" for n in range(600)])):
        client.hset(f"{size} hash", mapping={"a": text(f"{size} hash"), "b": number(), **dict.fromkeys(padding, "")})
        client.rpush(f"{size} list", text(f"{size} list"), *(part * 30 for part in padding), number())
        client.sadd(f"{size} set", text(f"{size} set"), number(), *padding)
        client.zadd(f"{size} zset", dict.fromkeys([text(f"{size} zset"), number(), *padding], 1.5))
    client.rpush("sizes", *("x" * size for size in (63, 64, 125, 126, 4095, 4096)), number())
    client.xadd("stream", {"a": text("stream"), "b": number()})
    client.xgroup_create("stream", "group", "0")
    client.xreadgroup("group", text("consumer"), {"stream": ">"})
    client.function_load(f"#!lua name=kept\n-- {text('function')}\nredis.register_function('f', function() end)")
    client.execute_command("SWAPDB", 0, 3)
    client.set("last", text("last"))
    return texts


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("redis"), "--maxmemory-policy", "allkeys-lfu") as server:
        texts = fill(server.client)
        server.client.save()
    return server.folder / "dump.rdb", texts


def test_a_scan_finds_what_every_type_hides(snapshot):
    path, texts = snapshot
    assert not [text for text in texts if text.encode() in path.read_bytes()]
    result = scan([path], [*texts, squeezable("never written"), "1555999999"])
    assert {hit.needle for hit in result.hits} == set(range(len(texts)))
    assert not result.skipped


def test_lzf_and_integers_come_out_as_they_went_in(tmp_path):
    generator = random.Random(1)
    words = [generator.randbytes(generator.randrange(1, 400)) for _ in range(40)]
    values = [b"a" * 5000, b"abc" * 999, b"".join(generator.choices(words, k=6000))]
    with Server(tmp_path) as server:
        server.client.mset(dict(zip("abc", values, strict=True)))
        server.client.rpush("list", "y" * 16_378, *NUMBERS)
        server.client.rpush("edge", *NUMBERS, "y" * 16_378)
        server.client.save()
    found = decoded(tmp_path / "dump.rdb").split(b"\xff\xff")
    assert all(value in b"\xff\xff".join(found) for value in values)
    assert all(found.count(b"%d" % number) >= 2 for number in NUMBERS)


def test_the_ziplists_of_redis_6_give_their_integers():
    entries = b"\x00\x02hi" + b"\x04\xf8" + b"\x02\xfe\x9c" + b"\x03\x41\x00" + b"x" * 256
    entries += b"\xfe\x03\x01\x00\x00\xe0" + (15_551_234_567).to_bytes(8, "little")
    assert list(redis._ziplist_integers(bytes(10) + entries + b"\xff")) == [7, -100, 15_551_234_567]


@pytest.fixture(scope="module")
def append_only(tmp_path_factory):
    """One file as Redis 6 keeps it: a snapshot and then commands, the last of which restores a compressed value."""
    folder = tmp_path_factory.mktemp("redis")
    with Server(folder, "--appendonly", "yes", "--aof-timestamp-enabled", "yes") as server:
        server.client.set("restored", squeezable("restored"))
        payload = server.client.dump("restored")
        server.client.delete("restored")
        server.client.set("early", squeezable("preamble"))
        server.client.bgrewriteaof()
        until(server.is_idle)
        server.client.set("late", "a plain command\r\n*3\r\n")
        server.client.restore("restored", 0, payload)
    return [next(folder.rglob(pattern)).read_bytes() for pattern in ("*.base.rdb", "*.incr.aof")]


def test_a_scan_reads_a_preamble_commands_and_restored_values(append_only, tmp_path):
    texts = [squeezable("preamble"), "a plain command", squeezable("restored")]
    for data, expected in ((b"".join(append_only), {0, 1, 2}), (append_only[1], {1, 2})):
        (tmp_path / "log").write_bytes(data)
        result = scan([tmp_path / "log"], texts)
        assert ({hit.needle for hit in result.hits}, result.skipped) == (expected, ())


def test_commands_may_end_anywhere_but_not_in_rubbish(append_only, tmp_path):
    path, commands = tmp_path / "appendonly.aof", append_only[1]
    for end in range(len(commands)):
        path.write_bytes(commands[:end])
        assert squeezable("restored").encode().startswith(decoded(path).removesuffix(b"\xff\xff"))
    path.write_bytes(commands + b"rubbish")
    assert scan([path], ["not in there"]).skipped


def test_a_snapshot_that_is_cut_short_is_skipped_unless_redis_was_still_writing_it(snapshot, tmp_path):
    path, texts = snapshot
    for name, skips in (("dump.rdb", 1), ("temp-123.rdb", 0)):
        (tmp_path / name).write_bytes(path.read_bytes()[:-9])
        result = scan([tmp_path / name], texts)
        assert (len({hit.needle for hit in result.hits}), len(result.skipped)) == (len(texts), skips)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"REDIS0099\x63\x01k", "type 99"),
        (b"VALKEY080\xff", "Valkey"),
        (b"REDIS0010\x00\x01k\xc3\x02\x80\x7f\x00\x00\x00ab", "over 32 MiB"),
        (b"REDIS0010\x00\x01k\xc3\x02\x03\x20\x05\xff" + bytes(8), "damaged"),
        (b"REDIS0010\xff" + bytes(8) + b"\x00\x01k\xc3", "damaged"),
    ],
)
def test_what_cannot_be_read_is_never_clean(tmp_path, data, reason):
    (tmp_path / "dump.rdb").write_bytes(data)
    assert reason in scan([tmp_path], ["not in there"]).skipped[0].reason


def test_damage_raises_nothing_but_unreadable(snapshot, tmp_path):
    generator, whole, noticed = random.Random(2), snapshot[0].read_bytes(), 0
    for _ in range(100):
        data = bytearray(whole)
        for _ in range(5):
            data[generator.randrange(9, len(data))] = generator.randrange(256)
        (tmp_path / "dump.rdb").write_bytes(data)
        try:
            decoded(tmp_path / "dump.rdb")
        except Unreadable:
            noticed += 1
    assert noticed
