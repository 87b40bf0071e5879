"""What to build, and for a folder a clean copy, so that the user's own is never written to."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement

from apexjit.doctor.report import InputError
from apexjit.toolkit.paths import plain_name

_BUILD_PRODUCT = re.compile(
    r"__pycache__|\.eggs|_skbuild|.+\.egg-info|.+\.(cpython-[^.]+|abi3)\.so|\.ninja_(deps|log)"
    r"|(temp|lib|bdist)\.linux-.+|scripts-3\.\d+"
)
# Entries by which a folder gives itself away as a build tree or a Python environment.
_DISPOSABLE_MARKS = frozenset({"CMakeCache.txt", ".ninja_log", "pyvenv.cfg", "conda-meta"})
_PROJECT_FILES = ("setup.py", "pyproject.toml")
_ARCHIVES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar", ".zip")
_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cu")
# Weights and data sets often lie beside the sources, and no build rewrites them. They are known by
# their kind, as a data set may be a million small files, or else by their size.
_DATA = re.compile(
    r"\.(pth?|ckpt|safetensors|gguf|onnx|np[yz]|pkl|h5|hdf5|mat|parquet|arrow|tfrecord|mdb|ply|pcd"
    r"|jpe?g|png|tiff?|exr|webp|mp[34]|avi|mov|wav|flac|nii|dcm)",
    re.IGNORECASE,
)
_LINK_ABOVE_BYTES = 4 << 20
# What a build may generate, at any size. It would write through a link.
_CODE = re.compile(
    r"\.(c|cc|cpp|cxx|cu|h|hpp|cuh|inc|inl|pyi?|o|a|ptx|cubin|fatbin|so(\.\d+)+)$|^[^.]+$"
)
_LONG_AGO = 631_152_000  # 1990, as a wheel holds no date before 1980.
_PARENTS_IN_REACH = 3


@dataclass(frozen=True)
class Source:
    #: As pip takes it.
    text: str
    folder: Path | None = None
    extras: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        """A name that is safe in a path, and holds none of a URL's credentials."""
        return re.split(r"[^\w.-]", self.text.rstrip("/").rpartition("/")[2])[0][:40]


def parse(text: str) -> Source:
    """Read a folder, an sdist, a git URL or a requirement. A folder may be followed by [extras]."""
    parts = re.fullmatch(r"(.+)\[([\w ,.-]+)\]", text)
    name, extras = parts.groups() if parts and not os.path.exists(text) else (text, "")
    if name.startswith("file://"):
        name = unquote(urlsplit(name).path)
    path = Path(os.path.abspath(os.path.expanduser(name)))
    wanted = tuple(re.findall(r"[\w.-]+", extras))
    if name.endswith(".whl"):
        raise InputError(f"{name} is built already. Give its source, or install it with pip.")
    if name and any(os.path.isfile(path / file) for file in _PROJECT_FILES):
        return Source(str(path), path, wanted)
    if os.path.isfile(path) and name.endswith(_ARCHIVES):
        return Source(str(path), None, wanted)
    if re.fullmatch(r"[\w.-]+@[\w.-]+:.+", text):
        return Source("git+ssh://" + text.replace(":", "/", 1))
    if re.match(r"[a-z+]+://", text):
        # pip would download a repository's web page as if it were an archive.
        url = urlsplit(text)
        is_repository = url.scheme in ("http", "https", "ssh", "git") and not url.path.endswith(
            _ARCHIVES
        )
        return Source(f"git+{text}" if is_repository else text)
    if os.path.isdir(path) and name and not re.fullmatch(r"\w[\w.-]*", name):
        raise InputError(f"{name} holds no setup.py or pyproject.toml. Give the project's folder.")
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        requirement = None
    if requirement is None or (text.endswith(_ARCHIVES) and not requirement.url):
        raise InputError(f"{text!r} is not a project folder, an sdist, a requirement or a git URL.")
    return Source(text, None, tuple(sorted(requirement.extras)))


def clean_copy(project: Path, scratch: Path) -> Path:
    """Copy `project` into `scratch` without the products of earlier builds, and return the copy.

    An extension inside a larger repository may reach for `../third_party`, so the folders around
    the project are linked into the same places around the copy. The copy's own path is plain.
    """
    project = project.resolve()
    parents = list(project.parents)[:_PARENTS_IN_REACH]
    place = scratch / "source"
    for parent, onward in reversed(list(zip(parents, [project, *parents], strict=False))):
        place.mkdir()
        for entry in _entries(parent):
            if entry.name == ".git":
                _copy(entry, place / entry.name, project, scratch)
            elif entry != onward:
                (place / entry.name).symlink_to(entry)
        if (name := plain_name(onward.name)) != onward.name:
            (place / onward.name).symlink_to(name)
        place /= name
    _copy(project, place, project, scratch)
    return place


def _copy(original: Path, copy: Path, project: Path, scratch: Path) -> None:
    if original.is_symlink():
        # Relative, so that a link into the project leads into the copy.
        target = original.readlink()
        inside = target.is_relative_to(project)
        copy.symlink_to(os.path.relpath(target, original.parent) if inside else target)
    elif original.is_dir() and original.parts[-2:] != (".git", "objects"):
        copy.mkdir()
        for entry in _entries(original):
            if entry != scratch and not _is_stale(entry):
                _copy(entry, copy / entry.name, project, scratch)
    elif original.suffix == ".so":
        # It may be a vendor's or an earlier build's. Backdated, it never passes for up to date.
        os.utime(shutil.copy(original, copy), (_LONG_AGO, _LONG_AGO))
    elif _needs_copy(original):
        shutil.copy2(original, copy)
        copy.chmod(copy.stat().st_mode | 0o200)
    else:
        copy.symlink_to(original)


def _needs_copy(path: Path) -> bool:
    if _DATA.fullmatch(path.suffix) or not (path.is_file() and os.access(path, os.R_OK)):
        return False
    return bool(_CODE.search(path.name)) or path.stat().st_size <= _LINK_ABOVE_BYTES


def _is_stale(entry: Path) -> bool:
    if _BUILD_PRODUCT.fullmatch(entry.name) or entry.parts[-2:] == ("build", "lib"):
        return True
    if entry.suffix == ".o":
        return any(entry.with_suffix(suffix).exists() for suffix in _SOURCE_SUFFIXES)
    names = [child.name for child in _entries(entry)]
    if entry.name == "build" and names and all(map(_BUILD_PRODUCT.fullmatch, names)):
        return True
    if _DISPOSABLE_MARKS.isdisjoint(names):
        return False
    # A folder that was built in place also holds sources.
    return not any(name.endswith(("CMakeLists.txt", *_SOURCE_SUFFIXES)) for name in names)


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except (NotADirectoryError, FileNotFoundError, PermissionError):
        return []
