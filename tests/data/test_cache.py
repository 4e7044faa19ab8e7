import os
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from uniter.data.cache import PieceCache, cache_folder, cached_file
from uniter.errors import UniterError


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("UNITER_CACHE", str(tmp_path))


def cached(facts, content=b"content"):
    return cached_file("kind", facts, "name.txt", lambda path: path.write_bytes(content))


def test_an_entry_is_made_once_for_all_who_ask_together():
    together, writes = Barrier(4), []

    def ask(_):
        together.wait()
        return cached_file("kind", 0, "name", lambda path: writes.append(path.write_text("a")))

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(ask, range(4)))) == len(writes) == 1


def test_only_other_facts_or_damage_make_an_entry_again(caplog):
    path = cached(0, b"first")
    assert cached(0, b"second").read_bytes() == b"first"
    assert cached(1, b"third").read_bytes() == b"third"
    assert "damaged" not in caplog.text
    path.write_bytes(b"frist")
    assert cached(0, b"fourth").read_bytes() == b"fourth"
    assert "damaged" in caplog.text and not path.exists()


def test_a_failed_or_killed_write_leaves_nothing_in_the_entry(caplog):
    def fail(path):
        path.write_bytes(b"half")
        raise OSError("The disk is full")

    with pytest.raises(OSError, match="full"):
        cached_file("kind", 0, "name.txt", fail)
    [entry] = cache_folder("kind").iterdir()
    assert not any(entry.iterdir())
    (entry / ".unnamed.0.partial").write_bytes(b"half")
    assert [cached(0)] == list(entry.iterdir())
    assert "damaged" not in caplog.text


def test_unused_entries_are_evicted():
    unused, used = cached(0), cached(1)
    for path in (unused, used):
        os.utime(path.parent, (0, 0))
    cached(1)
    cached(2)
    assert (unused.exists(), used.exists()) == (False, True)


def test_the_least_recently_read_piece_makes_room(monkeypatch):
    monkeypatch.setenv("UNITER_CACHE_GB", "250e-9")
    pieces = PieceCache()
    for age, name in (20, "a"), (10, "b"):
        pieces.fetch(name, 100, lambda: bytes(100))
        path = cache_folder("pieces") / name
        os.utime(path, (0, path.stat().st_mtime - age))
    pieces.read("a", 0, 1)
    pieces.fetch("c", 100, lambda: bytes(100))
    assert [pieces.read(name, 99, 1) for name in "abc"] == [b"\0", None, b"\0"]


@pytest.mark.parametrize("limit", ["0", "lots"])
def test_a_bad_limit_is_refused(limit, monkeypatch):
    monkeypatch.setenv("UNITER_CACHE_GB", limit)
    with pytest.raises(UniterError, match="gigabytes above 0"):
        PieceCache()
