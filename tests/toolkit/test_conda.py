"""Fetching through rattler, from a channel that the test serves itself."""

import hashlib
import io
import json
import logging
import multiprocessing
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from apexjit.toolkit.downloads import Download
from apexjit.toolkit.errors import FetchError

pytest.importorskip("rattler")
from apexjit.toolkit import conda

RECORD = {"name": "tool", "version": "1", "build": "0", "build_number": 0, "depends": []}


def package(script):
    paths = {"paths": [{"_path": "bin/tool", "path_type": "hardlink"}], "paths_version": 1}
    files = {"info/index.json": json.dumps(RECORD), "info/paths.json": json.dumps(paths)}
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:bz2") as archive:
        for name, text in {**files, "bin/tool": script}.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return packed.getvalue()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    folder = tmp_path / "served/conda-forge/noarch"
    folder.mkdir(parents=True)
    genuine = package("genuine")
    (folder / "tool-1-0.tar.bz2").write_bytes(genuine)
    record = {**RECORD, "subdir": "noarch", "size": 3_000_000}
    record["sha256"] = hashlib.sha256(genuine).hexdigest()
    (folder / "repodata.json").write_text(json.dumps({"packages": {"tool-1-0.tar.bz2": record}}))
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}/conda-forge"
        installer = SimpleNamespace(environ=lambda: {"APEXJIT_CONDA_CHANNEL": address})
        yield SimpleNamespace(folder=folder, installer=installer)
        server.shutdown()


def download(tmp_path, spec="tool"):
    entry = tmp_path / "cache/tool"
    return Download("the tool", "conda-forge", (spec,), entry, entry / "bin/tool")


def test_a_fetch_says_its_size_and_leaves_only_its_entry(mirror, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "apexjit.toolkit"):
        download(tmp_path).fetch(mirror.installer)
    assert "Fetching the tool from conda-forge: 3 MB" in caplog.messages
    assert (tmp_path / "cache/tool/bin/tool").read_text() == "genuine"
    assert [each.name for each in (tmp_path / "cache").iterdir()] == ["tool"]


def test_a_package_that_does_not_match_its_hash_is_refused(mirror, tmp_path):
    (mirror.folder / "tool-1-0.tar.bz2").write_bytes(package("altered"))
    with pytest.raises(FetchError):
        download(tmp_path).fetch(mirror.installer)
    assert list((tmp_path / "cache").iterdir()) == []


def test_an_interrupted_fetch_leaves_no_writer_and_no_files(mirror, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(conda._logger, "info", interrupt)
    others = set(multiprocessing.active_children())
    with pytest.raises(KeyboardInterrupt):
        download(tmp_path).fetch(mirror.installer)
    assert set(multiprocessing.active_children()) <= others
    assert list((tmp_path / "cache").iterdir()) == []


def test_a_version_that_the_channel_lacks_is_named(mirror, tmp_path):
    with pytest.raises(FetchError, match="tool 2"):
        download(tmp_path, "tool=2").fetch(mirror.installer)


@pytest.mark.parametrize(
    ("condarc", "variables", "expected"),
    [
        ("channels: [defaults]\nchannel_alias:", {}, "conda-forge"),
        ("channel_alias: https://m.example/", {}, "https://m.example/conda-forge"),
        ("\ufeffchannel_alias: https://m.example\r\n", {}, "https://m.example/conda-forge"),
        (
            "custom_channels: {conda-forge: 'https://m.example'}",
            {},
            "https://m.example/conda-forge",
        ),
        ("channels: [a, 'https://m.example/conda-forge']", {}, "https://m.example/conda-forge"),
        ("mirrored_channels: {conda-forge: ['https://m.example/cf']}", {}, "https://m.example/cf"),
        (
            "channel_alias: https://weaker.example",
            {"CONDA_CHANNEL_ALIAS": "https://m.example"},
            "https://m.example/conda-forge",
        ),
    ],
)
def test_the_users_mirror_is_taken(tmp_path, condarc, variables, expected):
    (tmp_path / ".condarc").write_text(condarc, encoding="utf-8")
    assert conda.channel({"HOME": str(tmp_path), **variables}) == expected


@pytest.mark.parametrize("condarc", ["channels: [unclosed", "just words", "custom_channels: [a]"])
def test_broken_conda_settings_are_named_and_not_passed_over(tmp_path, condarc):
    (tmp_path / ".condarc").write_text(condarc)
    with pytest.raises(FetchError, match=r"\.condarc"):
        conda.channel({"HOME": str(tmp_path)})
