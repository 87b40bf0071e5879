"""Record which torch releases have which symbols, headers, C++ names and Python names.

    pip download --no-deps --python-version 3.8 --platform manylinux1_x86_64 -d wheels torch==1.8.1
    ...one Linux CUDA wheel for each series...
    python scripts/torch_history.py wheels/*.whl

A folder that a wheel was installed into serves as well as the wheel. Needs binutils' `nm`.
Writes src/apexjit/doctor/data/torch_*.tsv.gz, which `apexjit.doctor.history` reads.
"""

import ast
import gzip
import re
import subprocess
import sys
import tempfile
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

DATA = Path(__file__).parents[1] / "src/apexjit/doctor/data"

LIBRARY = re.compile(r"lib(c10|c10_cuda|caffe2|caffe2_gpu|torch(_cpu|_cuda\w*|_python)?)\.so")
# To stay small, the history holds only the parts of torch that extensions use.
WANTED_SYMBOL = re.compile(
    r"_Z(T[VI])?NK?(3c10|2at|4c10d\d+(ProcessGroup|Work)[A-Z\d]|6caffe2(8TypeMeta|6detail)"
    r"|5torch(7Library|11CppFunction|6detail|3jit\d+(parseSchema|parseName)"
    r"|8autograd(?!9generated|12VariableType|8profiler))|8pybind116detail11type_caster)"
    r"|_Z\d+THP|THP|THC(State|uda(Check|Malloc|Free))|_+TH|aoti_torch_(?!cpu_|cuda_|mkldnn)"
)
UNWANTED_SYMBOL = re.compile(
    r"_Z(T[VI])?NK?2at(\d+(native|cpu|meta|redispatch|composite\w+|functionalization|functorch"
    r"|TypeDefault|\w*Type|vec)\d|4cuda(7tunable|\d+[a-z_][a-z\d_]*E))|10redispatch|\d+\w+_out4call"
)
WANTED_HEADER = re.compile(r"(ATen|c10|c10d|TH|THC|THCUNN|torch|caffe2/(core|serialize))/")
API_HEADER = re.compile(
    r"(ATen(/core|/cuda|/cuda/detail)?|c10/\w+|c10/cuda/impl|THC?|torch(/headeronly/.*)?"
    r"|torch/csrc/(api/include/torch|stable))/(?!Native|Redispatch|Registration|\w+_inl\.)[^/]+"
)
WANTED_MODULE = re.compile(
    r"torch(\.(?!testing|test|onnx|ao|quantization|distributions|legacy)\w+)?"
    r"|torch\.(amp|cuda|distributed|optim|utils|nn|autograd|_library|backends)(\.\w+){1,2}"
)
MODULES_WITH_NAMES = re.compile(
    r"torch(\.(_C|_six|_utils|library|compiler|amp\.?\w*|autograd|cuda(\.amp\.?\w*)?|nn|jit"
    r"|nn\.functional|optim(\.lr_scheduler|\.optimizer)?|distributed(\.distributed_c10d)?"
    r"|utils\.(cpp_extension|_pytree|checkpoint)))?"
)


@dataclass
class Release:
    version: Version
    #: Each exported symbol's library.
    symbols: dict[str, str]
    names: set[str]


def read_release(source: Path) -> Release:
    if source.is_dir():
        return read_folder(source / "torch")
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(source) as wheel:
        wanted = (
            name
            for name in wheel.namelist()
            if not name.startswith(("torch/test", "torch/bin"))
            and (".so" not in name or LIBRARY.match(Path(name).name))
        )
        wheel.extractall(folder, wanted)
        return read_folder(Path(folder) / "torch")


def read_folder(torch: Path) -> Release:
    version = re.search(r"__version__ = '([\d.]*\d)", (torch / "version.py").read_text())
    assert version, f"{torch} has no version"
    names = {*cxx_names(torch), *python_names(torch)}
    return Release(Version(version[1]), dict(exported_symbols(torch)), names)


def exported_symbols(torch: Path) -> Iterator[tuple[str, str]]:
    for library in sorted((torch / "lib").iterdir()):
        if named := LIBRARY.match(library.name):
            listing = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
            for kind, symbol in re.findall(r" (\w) (\S+)$", listing, re.MULTILINE):
                # A weak function comes from a header, so an extension has its own copy.
                if kind != "W" or "TypeMeta" in symbol:
                    yield symbol, named[0]


def cxx_names(torch: Path) -> Iterator[str]:
    include = next(path for path in (torch / "include", torch / "lib/include") if path.is_dir())
    for header in include.rglob("*.*"):
        name = header.relative_to(include).as_posix()
        if WANTED_HEADER.match(name) and not re.search(r"_(dispatch|native|ops|meta)\.h", name):
            yield f"<{name}>"
        if API_HEADER.fullmatch(name) and "/generic/" not in name:
            text = header.read_text(errors="replace")
            code = re.sub(r'//.*|/\*[\s\S]*?\*/|"[^"\n]*"|#\s*include.*', " ", text)
            yield from re.findall(r"\b[A-Za-z_]\w{2,}", code)


def python_names(torch: Path) -> Iterator[str]:
    files = defaultdict(list)
    for file in (*torch.rglob("*.py"), *torch.rglob("*.pyi")):
        parts = file.relative_to(torch.parent).with_suffix("").parts
        files[".".join(parts).removesuffix(".__init__")].append(file)
    for module in files:
        if WANTED_MODULE.fullmatch(module):
            yield module
        if MODULES_WITH_NAMES.fullmatch(module):
            yield from (f"{module}.{name}" for name in defined_in(module, files))


def defined_in(module: str, files: dict[str, list[Path]]) -> Iterator[str]:
    for file in files.get(module, ()):
        try:
            with warnings.catch_warnings(action="ignore"):
                pending: list[ast.AST] = [ast.parse(file.read_bytes())]
        except SyntaxError:  # Some early stubs are not valid Python.
            continue
        package = module if file.stem == "__init__" else module.rpartition(".")[0]
        while pending:
            node = pending.pop()
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                yield node.name
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                yield node.id
            elif isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
                origin = f"{package}.{node.module}" if node.level else node.module or ""
                # `*` skips private names, but torch copies those of its compiled core by hand.
                names = defined_in(origin, files) if origin != module else ()
                yield from (n for n in names if n[0] != "_" or origin.startswith("torch._C"))
            elif isinstance(node, ast.alias):
                yield node.asname or node.name
            else:
                pending.extend(ast.iter_child_nodes(node))


def write(releases: list[Release]) -> None:
    """One sorted row a name: the name, and a hexadecimal bit for each release that has it."""
    releases = sorted(releases, key=lambda release: release.version)
    symbols: dict[str, int] = defaultdict(int)
    names: dict[str, int] = defaultdict(int)
    libraries = {}
    for index, release in enumerate(releases):
        for symbol, library in release.symbols.items():
            if WANTED_SYMBOL.match(symbol) and not UNWANTED_SYMBOL.search(symbol):
                symbols[symbol] |= 1 << index
                libraries[symbol] = library
        for name in release.names:
            names[name] |= 1 << index
    everywhere = (1 << len(releases)) - 1
    tables = {
        "symbols": [f"{name}\t{bits:x}\t{libraries[name]}" for name, bits in symbols.items()],
        # A name that every release has can never explain a failure.
        "names": [f"{name}\t{bits:x}" for name, bits in names.items() if bits != everywhere],
    }
    heading = " ".join(str(release.version) for release in releases)
    for table, rows in tables.items():
        text = "\n".join([heading, *sorted(rows), ""])
        (DATA / f"torch_{table}.tsv.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    write([read_release(Path(argument)) for argument in sys.argv[1:]])
