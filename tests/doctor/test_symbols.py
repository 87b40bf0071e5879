import pytest
from packaging.version import Version

from apexjit.doctor import history, symbols
from apexjit.doctor.facts import Facts

ZEROS = (
    "_ZN2at4_ops5zeros4callEN3c108ArrayRefINS2_6SymIntEEENS2_8optionalINS2_10ScalarTypeEEE"
    "NS6_INS2_6LayoutEEENS6_INS2_6DeviceEEENS6_IbEE"
)
NEW_STRING = "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
CHECK_FAIL = "_ZN3c106detail14torchCheckFailEPKcS2_jRK"


def summary(symbol, **facts):
    return symbols.undefined(symbol, Facts(**facts)).finding(Facts(**facts)).summary


@pytest.mark.parametrize(
    "symbol",
    [ZEROS, ZEROS.lower(), ZEROS[:70], ZEROS[:70].lower(), ZEROS + "Traceback"],
    ids=["whole", "lower-cased", "cut short", "both", "run into the next line"],
)
def test_a_damaged_symbol_is_still_identified(symbol):
    text = summary(symbol)
    assert "at::_ops::zeros::call(c10::ArrayRef<c10::SymInt>, c10::optional<" in text
    assert "from libtorch_cpu.so. torch 1.13 to 2.1 exports it." in text


def test_a_symbol_cut_inside_its_name_still_names_its_owner():
    assert "at::_ops::zer(...) from libtorch_cpu.so" in summary(ZEROS[:15])


def test_the_running_torchs_near_twin_is_named():
    text = summary("_ZN3c104cuda29c10_cuda_check_implementationEiPKcS2_ib", torch=Version("2.11.0"))
    assert "torch 2.0 to 2.9 exports it; 2.11 does not." in text
    assert "char const*, unsigned int, bool) instead" in text


@pytest.mark.parametrize(
    ("symbol", "facts", "cause"),
    [
        (CHECK_FAIL + "Ss", {}, "cxx11-abi-mismatch"),
        (CHECK_FAIL + NEW_STRING, {}, "cxx11-abi-mismatch"),
        ((CHECK_FAIL + NEW_STRING).lower(), {}, "cxx11-abi-mismatch"),
        (CHECK_FAIL + NEW_STRING[:20], {}, "cxx11-abi-mismatch"),
        (CHECK_FAIL + NEW_STRING, {"torch": Version("2.4.0")}, "cxx11-abi-mismatch"),
        # torch 1.7 has no such function under either ABI.
        (CHECK_FAIL + "Ss", {"torch": Version("1.7.1")}, "built-for-other-torch"),
        (CHECK_FAIL + "Ss", {"cxx11_abi": False}, "built-for-other-torch"),
        # This form of the constructor went long before the ABI changed.
        ("_ZN3c105ErrorC1ENS_14SourceLocationERKSs", {}, "built-for-other-torch"),
        ("_ZN3c105ErrorC1ENS_14SourceLocationERK" + NEW_STRING, {}, "cxx11-abi-mismatch"),
        ("_ZNK5torch8autograd4Node4nameEv", {}, "cxx11-abi-mismatch"),
        ("_ZNSt14_Optional_baseIN3c106SymIntELb0ELb0EED2Ev", {}, "built-for-other-torch"),
        ("_ZN2at6future7unknownEv", {}, "built-for-other-torch"),
        ("_ZNSt15__exception_ptr13exception_ptr9_M_addrefEv", {}, "glibc-or-glibcxx-too-old"),
        ("__cudaRegisterFatBinaryEnd", {}, "cuda-libraries-mixed"),
    ],
)
def test_another_version_is_told_from_the_other_abi(symbol, facts, cause):
    assert symbols.undefined(symbol, Facts(**facts)).cause == cause


def test_a_symbol_of_no_known_library_is_not_judged():
    assert symbols.undefined("_Z11my_launcherPf", Facts()) is None


def test_names_have_their_history():
    assert history.describe(history.releases_with("<THC/THC.h>")) == "1.0 to 1.10"
    assert history.describe(history.releases_with("torch.library.custom_op")) == "2.4 and later"
    assert history.releases_with("<torch/extension.h>") is None
