import os

import pytest

from apexjit.toolkit import cache


def test_an_entry_appears_only_when_it_is_whole(tmp_path):
    with cache.creating(tmp_path / "entry") as staged:
        (staged / "nvcc").touch()
        assert not (tmp_path / "entry").exists()
    assert sorted(each.name for each in tmp_path.rglob("*")) == ["entry", "nvcc"]


def test_an_interruption_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), cache.creating(tmp_path / "entry") as staged:
        (staged / "half").touch()
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == []


def test_of_two_runs_at_once_the_first_to_finish_wins(tmp_path):
    with cache.creating(tmp_path / "entry") as slow:
        (slow / "slow").touch()
        with cache.creating(tmp_path / "entry") as quick:
            (quick / "quick").touch()
    assert sorted(each.name for each in tmp_path.rglob("*")) == ["entry", "quick"]


def test_what_a_killed_run_left_long_ago_is_removed(tmp_path):
    (tmp_path / ".partial-old").mkdir()
    os.utime(tmp_path / ".partial-old", (0, 0))
    with cache.creating(tmp_path / "entry"):
        assert not (tmp_path / ".partial-old").exists()


def test_only_our_own_old_builds_are_removed(monkeypatch, tmp_path):
    monkeypatch.setenv("APEXJIT_CACHE_DIR", str(tmp_path))
    old, recent = cache.new_build_log("old"), cache.new_build_log("recent")
    foreign = tmp_path / "builds/nightly/build.log"
    foreign.parent.mkdir()
    for log in (old, recent, foreign):
        log.touch()
    for log in (old, foreign):
        os.utime(log.parent, (0, 0))
    cache.new_build_log("next")
    assert [log.parent.exists() for log in (old, recent, foreign)] == [False, True, True]


def test_the_cache_follows_the_users_settings(monkeypatch, tmp_path):
    monkeypatch.delenv("APEXJIT_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.root() == tmp_path / "apexjit"
    monkeypatch.setenv("APEXJIT_CACHE_DIR", str(tmp_path / "own"))
    assert cache.root() == tmp_path / "own"
