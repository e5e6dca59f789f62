import subprocess
import sys

from hypothesis import given
from hypothesis import strategies as st

from tokenlift.engine.kv_cache.pool import PagePool
from tokenlift.protocol.prefix_hash import PrefixHashes


@given(st.lists(st.tuples(st.sampled_from("apsrt"), st.integers(0, 7)), min_size=30, max_size=200))
def test_a_held_page_is_never_handed_out_and_a_hash_never_finds_other_content(actions):
    pool, held, content = PagePool(5), [], {}
    for action, number in actions:
        name = bytes([number])
        if action == "a" and pool.num_free_pages:
            page = pool.allocate()
            assert page not in held
            held.append(page)
            content[page] = None
        elif action == "p" and held and content[held[-1]] is None:
            content[held[-1]] = name
            pool.publish(held[-1], name)
        elif action == "s" and name in pool:
            page = pool.share(name)
            assert content[page] == name
            held.append(page)
        elif action == "t" and (page := pool.touch_next(number)) is not None:
            assert page not in content
            content[page] = None
        elif action == "r" and held:
            pool.release([held.pop(number % len(held))])
        assert pool.num_free_pages == 5 - len(set(held))


def test_blank_pages_go_first_then_the_tail_of_the_oldest_prefix():
    pool = PagePool(5)
    for names in ([b"old head", b"old tail"], [b"new head", b"new tail"]):
        pages = [pool.allocate() for _ in names]
        for page, name in zip(pages, names, strict=True):
            pool.publish(page, name)
        pool.release(pages)
    assert [pool.allocate(), pool.allocate()] == [4, 1]
    assert b"old tail" not in pool and pool.share(b"old head") == 0


def test_the_pages_that_are_touched_ahead_are_the_next_to_be_allocated():
    pool = PagePool(8)
    first = [pool.allocate() for _ in range(3)]
    pool.release(first[2:])
    assert [pool.touch_next(3) for _ in range(3)] == [3, 4, None]
    assert [pool.allocate() for _ in range(3)] == [2, 3, 4]
    assert [pool.touch_next(9) for _ in range(4)] == [5, 6, 7, None]


def test_a_prefix_has_one_hash_in_every_process_and_for_every_size_of_page():
    code = f"from {PrefixHashes.__module__} import PrefixHashes as P\n"
    code += "print(P('a', 4).of_block(0, [1, 2, 3, 4]).hex())"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True).strip()
    assert printed == PrefixHashes("a", 2).of_block(1, [1, 2, 3, 4]).hex()
    assert printed != PrefixHashes("b", 2).of_block(1, [1, 2, 3, 4]).hex()
    assert printed != PrefixHashes("a", 2).of_block(1, [0, 2, 3, 4]).hex()


def test_a_page_that_is_computed_again_outlasts_its_idle_twin():
    pool = PagePool(3)
    pool.publish(old := pool.allocate(), b"prefix")
    pool.release([old])
    pool.publish(new := pool.allocate(), b"prefix")
    assert {pool.allocate(), pool.allocate()} == {0, 1, 2} - {new}
    assert pool.share(b"prefix") == new
