from hypothesis import given
from hypothesis import strategies as st

from unghost.backends.flat_names import join, prefix, split

PARTS = st.lists(st.sampled_from(["a", "/", "%", "2F", "25", "%2F"]), min_size=1, max_size=4).map("".join)
NAMESPACES = st.lists(PARTS, min_size=1, max_size=3).map(tuple)


@given(NAMESPACES, PARTS)
def test_a_name_comes_back_whatever_is_in_it(namespace, key):
    assert split(join(key, namespace)) == (namespace, key)


@given(PARTS)
def test_every_id_has_a_name(flat):
    namespace, key = split(flat)
    assert join(key, namespace) == flat


@given(NAMESPACES, NAMESPACES, PARTS)
def test_a_prefix_matches_whole_labels(outer, namespace, key):
    assert join(key, namespace).startswith(prefix(outer)) == (namespace[: len(outer)] == outer)


def test_ordinary_ids_are_left_as_written():
    assert split("users/50%/tz") == (("users", "50%"), "tz")
    assert split("https://example.org") == ((), "https://example.org")
