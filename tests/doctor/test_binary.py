"""`explain module.so`, on real shared objects that are linked against a made-up torch."""

import shutil
import struct
import subprocess

import pytest
from elftools.elf.elffile import ELFFile
from hypothesis import given
from hypothesis import strategies as st

from apexjit.doctor import elf
from apexjit.doctor.binary import explain_module
from apexjit.doctor.report import InputError
from support.machines import write

pytestmark = pytest.mark.compiler

CHECK = "_ZN3c104cuda29c10_cuda_check_implementationEiPKcS2_"
OLD_ABI = "_ZN3c106detail14torchCheckFailEPKcS2_jRKSs"
NEW_ABI = OLD_ABI[:-2] + "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"


def shared_object(path, source, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-xnone", "-Wl,--no-as-needed", *flags]
    subprocess.run(
        [*command, f"-Wl,-soname,{path.name}", "-o", path], input=source.encode(), check=True
    )
    return path


def needing(symbol):
    return f"void {symbol}(void); void call(void) {{ {symbol}(); }}"


def holding(*entries):
    """C source for a fat binary with an entry for each (kind, sm number)."""
    body = b"".join(
        struct.pack("<HHIQ12xI32x", kind, 257, 64, 8, sm) + bytes(8) for kind, sm in entries
    )
    fatbin = struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body
    return f'__attribute__((section(".nv_fatbin"))) char code[] = {{{str(list(fatbin))[1:-1]}}};'


@pytest.fixture
def libc10(machine):
    exports = "".join(f"void {symbol}(void) {{}}" for symbol in (CHECK + "ib", OLD_ABI))
    return shared_object(machine.torch() / "lib/libc10.so", exports)


@pytest.mark.parametrize(
    ("symbol", "cause"),
    [
        (CHECK + "ib", "none"),
        (OLD_ABI, "none"),
        ("PyModule_Create2", "none"),
        (CHECK + "jb", "built-for-other-torch"),
        (NEW_ABI, "cxx11-abi-mismatch"),
        ("my_forgotten_kernel", "inconclusive"),
    ],
)
def test_symbols_are_looked_up_in_the_targets_torch(machine, libc10, symbol, cause):
    module = shared_object(machine.root / "ops.so", needing(symbol), libc10)
    assert explain_module(module, machine.survey()).cause == cause


def test_a_library_must_be_where_the_loader_looks(machine, libc10):
    runtime = shared_object(machine.root / "old/libcudart.so.9.2", "void cudaFree(void) {}")
    module = shared_object(machine.root / "ops.so", needing("cudaFree"), runtime)
    finding = explain_module(module, machine.survey()).findings[0]
    assert "built for CUDA 9.2, but torch brings CUDA 12.1" in finding.summary
    bundled = shared_object(
        machine.root / "b.so", needing("cudaFree"), runtime, "-Wl,-rpath,$ORIGIN/old"
    )
    assert explain_module(bundled, machine.survey()).cause == "none"
    machine.environ["LD_LIBRARY_PATH"] = str(runtime.parent)
    assert explain_module(module, machine.survey()).cause == "none"


def test_a_cxx_runtime_that_is_too_old(machine, libc10):
    def runtime(folder, version):
        script = write(machine.root / "versions", f"{version} {{ global: *; }};")
        path = machine.root / folder / "libstdc++.so.6"
        return shared_object(path, "void helper(void) {}", f"-Wl,--version-script={script}")

    module = shared_object(
        machine.root / "ops.so", needing("helper"), runtime("new", "CXXABI_1.3.15")
    )
    machine.environ["LD_LIBRARY_PATH"] = str(runtime("old", "CXXABI_1.3.13").parent)
    report = explain_module(module, machine.survey())
    assert report.cause == "glibc-or-glibcxx-too-old"
    assert "needs CXXABI_1.3.15" in report.findings[0].summary


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ([(2, 80)], "none"),
        ([(2, 89), (2, 75)], "no-kernel-image"),
        ([(2, 75), (1, 75)], "none"),
        ([(2, 90), (1, 90)], "no-kernel-image"),
    ],
)
def test_gpu_code_is_checked_against_the_gpu(machine, libc10, entries, cause):
    machine.gpu("RTX 3090", "8.6")
    module = shared_object(machine.root / "ops.so", holding(*entries))
    assert explain_module(module, machine.survey()).cause == cause


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_architectures_are_read_from_what_nvcc_writes(tmp_path):
    source = write(tmp_path / "kernel.cu", "__global__ void kernel() {}")
    targets = ["-gencode=arch=compute_75,code=sm_75", "-gencode=arch=compute_80,code=compute_80"]
    subprocess.run(["nvcc", "-c", *targets, source, "-o", tmp_path / "kernel.o"], check=True)
    module = elf.read_module(tmp_path / "kernel.o")
    assert (module.archs, module.ptx_archs) == ((75,), (80,))


def test_a_module_for_another_python(machine, libc10):
    module = shared_object(machine.root / "ops.cpython-37m-x86_64-linux-gnu.so", "int x;")
    assert "built for Python 3.7" in explain_module(module, machine.survey()).findings[0].summary


def test_the_module_is_never_loaded(machine, libc10):
    trace = machine.root / "loaded"
    source = f'__attribute__((constructor)) void f(void) {{ creat("{trace}", 0600); }}'
    report = explain_module(
        shared_object(machine.root / "ops.so", "#include <fcntl.h>\n" + source), machine.survey()
    )
    assert [finding.cause for finding in report.findings] == ["built-without-cuda"]
    assert not trace.exists()


@pytest.fixture(scope="module")
def sound_module(tmp_path_factory):
    source = needing("puts") + holding((2, 80))
    return shared_object(tmp_path_factory.mktemp("elf") / "ops.so", source, "-w").read_bytes()


@given(data=st.data())
def test_no_damaged_file_crashes_the_reader(sound_module, tmp_path, data):
    content = bytearray(sound_module)
    # The headers and tables are at the two ends.
    for place in data.draw(st.lists(st.integers(-2000, 2000), max_size=12)):
        content[place] = data.draw(st.integers(0, 255))
    path = tmp_path / "damaged.so"
    path.write_bytes(content[: data.draw(st.sampled_from([None, None, 4, 100, 5000]))])
    try:
        assert elf.read_module(path).path == path
    except InputError as refusal:
        assert "damaged" in str(refusal)


def overwrite(path, section, place, value):
    """Put a word at `place(offset of the section's header, the section)`."""
    with path.open("r+b") as stream:
        file = ELFFile(stream)
        index = file.get_section_index(section)
        stream.seek(place(file["e_shoff"] + index * file["e_shentsize"], file.get_section(index)))
        stream.write(struct.pack("<I", value))


@pytest.mark.timeout(30)
@pytest.mark.parametrize("section", [".gnu.version_r", ".gnu.version_d"])
def test_a_wrong_count_of_versions_changes_nothing(tmp_path, section):
    path = shared_object(tmp_path / "ops.so", needing("puts"), "-w", "-Wl,--default-symver")
    sound = elf.read_module(path), elf.read_library(path, {"call"})
    overwrite(path, section, lambda header, _: header + 44, 2**31)  # sh_info
    assert (elf.read_module(path), elf.read_library(path, {"call"})) == sound


@pytest.mark.timeout(30)
def test_a_hash_table_that_runs_in_a_circle_is_refused(tmp_path):
    path = shared_object(tmp_path / "ops.so", needing("puts"), "-w", "-Wl,--hash-style=sysv")
    assert elf.read_library(path, {"call", "absent"}).provides == {"call"}

    def second_link(_, table):
        return table["sh_offset"] + 4 * (2 + table.params["nbuckets"] + 1)

    overwrite(path, ".hash", second_link, 1)
    with pytest.raises(InputError, match="damaged"):
        elf.read_library(path, {"absent"})
