import shlex

import pytest

from apexjit.doctor.report import InputError
from apexjit.toolkit.source import Source, clean_copy, parse


def lay_out(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


@pytest.fixture(autouse=True)
def _in_a_folder_of_sources(tmp_path, monkeypatch):
    lay_out(tmp_path, "ext/setup.py", "ext-1.0.tar.gz", "torchsort/notes.txt")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("text", "for_pip"),
    [
        ("torchsort", "torchsort"),
        ("torchsort==0.1.10", "torchsort==0.1.10"),
        ("ext @ https://example.org/ext.zip", "ext @ https://example.org/ext.zip"),
        ("https://example.org/e-1.tar.gz#sha256=00", "https://example.org/e-1.tar.gz#sha256=00"),
        (
            "git+https://example.org/a/b@v1#subdirectory=c",
            "git+https://example.org/a/b@v1#subdirectory=c",
        ),
        ("https://example.org/a/b", "git+https://example.org/a/b"),
        ("ssh://git@example.org/a/b", "git+ssh://git@example.org/a/b"),
        ("git@example.org:a/b.git", "git+ssh://git@example.org/a/b.git"),
    ],
)
def test_requirements_and_urls_are_spelled_for_pip(text, for_pip):
    assert parse(text) == Source(for_pip)


def test_local_sources_become_absolute(tmp_path):
    folder = tmp_path / "ext"
    assert parse("ext") == parse(folder.as_uri()) == Source(str(folder), folder)
    assert parse("./ext[a,b]") == Source(str(folder), folder, ("a", "b"))
    assert parse("ext-1.0.tar.gz") == Source(str(tmp_path / "ext-1.0.tar.gz"))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (".", "holds no setup.py"),
        ("./torchsort", "holds no setup.py"),
        ("./nowhere", "not a project folder"),
        ("gone-1.0.tar.gz", "not a project folder"),
        ("--index-url=x", "not a project folder"),
        ("", "not a project folder"),
        ("ext-1.0-py3-none-any.whl", "built already"),
    ],
)
def test_what_cannot_be_built_is_refused(text, complaint):
    with pytest.raises(InputError, match=complaint):
        parse(text)


def test_a_copy_holds_the_sources_and_no_build_products(tmp_path, scratch):
    kept = ["setup.py", "k.cu", "build/rules.py", "vendor/libx.so", "vendor/blob.o", ".git/HEAD"]
    kept += ["in_place/CMakeLists.txt", "in_place/CMakeCache.txt", "jit/kernel.cu"]
    lay_out(tmp_path / "ext", "build/temp.linux-x86_64-3.8/k.o", "jit/.ninja_log")
    stale = ["k.o", "p/_C.cpython-311-x86_64-linux-gnu.so", "e.egg-info/PKG-INFO"]
    stale += ["ops/build/lib.linux-x86_64-cpython-311/a.py", "out/CMakeCache.txt", "env/pyvenv.cfg"]
    lay_out(tmp_path / "ext", *kept, *stale)
    copy = clean_copy(tmp_path / "ext", scratch)
    assert {str(each.relative_to(copy)) for each in copy.rglob("*") if each.is_file()} == set(kept)


def test_writing_to_the_copy_leaves_the_original_alone(tmp_path, scratch):
    project = tmp_path / "ext"
    (project / "by_full_path.py").symlink_to(project / "setup.py")
    (project / "setup.py").chmod(0o444)
    copy = clean_copy(project, scratch)
    (copy / "setup.py").write_text("changed")
    (copy / "by_full_path.py").write_text("changed")
    assert (project / "setup.py").read_text() == "ext/setup.py"


def test_a_library_of_unknown_origin_is_kept_but_older_than_any_source(tmp_path, scratch):
    lay_out(tmp_path / "ext", "p/_C.so")
    copy = clean_copy(tmp_path / "ext", scratch)
    assert (copy / "p/_C.so").stat().st_mtime < (copy / "setup.py").stat().st_mtime


def test_files_around_the_project_stay_in_reach(tmp_path, scratch):
    lay_out(tmp_path, "repo/csrc/ext/setup.py", "repo/third_party/glm.h")
    copy = clean_copy(tmp_path / "repo/csrc/ext", scratch)
    assert (copy / "../../third_party/glm.h").read_text() == "repo/third_party/glm.h"


@pytest.mark.parametrize(
    ("name", "size", "linked"),
    [
        ("weights.bin", 1 << 30, True),
        ("one_of_a_million.JPEG", 1000, True),
        ("from_cython.cpp", 5 << 20, False),
        ("libkernels.a", 5 << 20, False),
        ("libkernels.so.1", 5 << 20, False),
    ],
)
def test_data_is_linked_but_nothing_that_a_build_may_rewrite(tmp_path, scratch, name, size, linked):
    with (tmp_path / "ext" / name).open("wb") as file:
        file.truncate(size)
    assert (clean_copy(tmp_path / "ext", scratch) / name).is_symlink() == linked


def test_the_copys_path_holds_nothing_that_a_shell_would_act_on(tmp_path, scratch):
    lay_out(tmp_path, "a: b/$(date) `id`/setup.py")
    copy = clean_copy(tmp_path / "a: b/$(date) `id`", scratch)
    assert shlex.quote(str(copy.resolve())) == str(copy)
    assert (copy / "../../a: b/$(date) `id`/setup.py").samefile(copy / "setup.py")


def test_scratch_space_inside_the_project_is_not_copied_into_itself(tmp_path):
    (tmp_path / "ext/tmp").mkdir()
    copy = clean_copy(tmp_path / "ext", tmp_path / "ext/tmp")
    assert [each.name for each in copy.iterdir()] == ["setup.py"]
