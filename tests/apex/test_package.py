import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES

import pytest
import torch
from torch.torch_version import TorchVersion

import apex
from apex import _autocast_utils
from apexjit.installation import check_installation

BARE_IMPORT = """
import sys, torch
before = set(sys.modules)
import apex, amp_C, fused_layer_norm_cuda
apex.amp.initialize, apex.fp16_utils, apex.normalization, apex.multi_tensor_apply
apex.optimizers.FusedAdam, apex.contrib.optimizers, apex.parallel.LARC, apex.transformer
slow = ("triton", "torch._dynamo", "torch.distributed.tensor", "sympy", "rich", "click")
slow += ("apexjit.profiling",)
print([name for name in slow if name in set(sys.modules) - before], torch.cuda.is_initialized())
"""


def test_a_bare_import_reaches_the_subpackages_and_loads_nothing_slow():
    printed = subprocess.check_output([sys.executable, "-c", BARE_IMPORT], text=True)
    assert printed.strip() == "[] False"


def test_pyprof_is_imported_on_first_use(monkeypatch):
    monkeypatch.delitem(vars(apex), "pyprof", raising=False)
    assert apex.pyprof is sys.modules["apex.pyprof"]
    assert not hasattr(apex, "RNN")


def test_an_old_torch_is_named():
    with pytest.raises(ImportError, match=r"needs torch 2\.4 or later, but this is 1\.13\.1"):
        check_installation(TorchVersion("1.13.1+cu117"))
    for version in "2.4.0a0+07cecf4168.nv24.05", "2.10.0":
        check_installation(TorchVersion(version))


def test_a_compiled_module_left_by_nvidias_apex_is_named(tmp_path, monkeypatch):
    (tmp_path / f"amp_C{EXTENSION_SUFFIXES[0]}").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(UserWarning, match="hides apexjit's amp_C.*pip uninstall apex"):
        check_installation(torch.__version__)


def test_deprecated_warning():
    with pytest.warns(FutureWarning, match="going away") as caught:
        apex.deprecated_warning("going away")
    assert caught[0].category is apex.DeprecatedFeatureWarning


def test_cudnn_check(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 8400)
    assert apex.check_cudnn_version_and_warn("--fast", 8400)
    with pytest.warns(UserWarning, match="`--fast` needs cuDNN 9000 or later, but torch has 8400"):
        assert not apex.check_cudnn_version_and_warn("--fast", 9000)


def test_autocast_helpers(real_device):
    single, double, whole = (
        torch.ones(1, dtype=dtype, device=real_device) for dtype in (None, torch.double, torch.long)
    )
    assert _autocast_utils._cast_if_autocast_enabled(single)[0] is single
    assert _autocast_utils._get_current_dtype(torch.half) == torch.float32
    assert torch.half in _autocast_utils._get_autocast_dtypes()
    with torch.autocast(real_device.type, torch.bfloat16):
        *tensors, other = _autocast_utils._cast_if_autocast_enabled(single, double, whole, "text")
    assert ([t.dtype for t in tensors], other) == (
        [torch.bfloat16, torch.double, torch.long],
        "text",
    )
