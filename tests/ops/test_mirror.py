import pytest
import torch

from apexjit.ops.mirror import Mirror
from apexjit.runtime import forced_backend
from support.numerics import BF16, F16
from support.precision import assert_same

SHAPES = [(5,), (0,), (3, 2048), (), (2, 4, 3, 3), (2049,)]


def pairs(device, shapes=SHAPES, dtype=F16):
    masters = [torch.randn(shape, device=device) for shape in shapes]
    masters = [m.to(memory_format=torch.channels_last) if m.ndim == 4 else m for m in masters]
    return [master.to(dtype) for master in masters], masters


def copies(tensors):
    return [tensor.clone() for tensor in tensors]


def test_an_edited_master_survives_and_reaches_its_half(device):
    halves, masters = pairs(device)
    mirror = Mirror(halves, masters)
    for _ in range(2):
        torch._foreach_add_(masters, 0.3)
        edited = copies(masters)
        mirror.adopt()
        mirror.publish()
        assert_same(masters, edited)
        assert_same(halves, [master.half() for master in edited])


@pytest.mark.parametrize("index", [0, 2047, 2048, 6143])
def test_an_edited_half_replaces_only_that_element_of_its_master(device, index):
    halves, masters = pairs(device, [(5,), (3, 2048)])
    mirror, expected = Mirror(halves, masters), copies(masters)
    halves[1].data.view(-1)[index] = expected[1].view(-1)[index] = 9
    mirror.adopt()
    assert_same(masters, expected)


@pytest.mark.parametrize("edit", [torch.neg, torch.zeros_like, lambda t: t.flip(0)])
def test_edits_that_keep_a_plain_sum_are_noticed(device, edit):
    master = torch.tensor([1.0, -1.0, 2.0, -2.0] * 2, device=device)
    half = master.half()
    mirror = Mirror([half], [master])
    half.copy_(edit(half))
    mirror.adopt()
    assert_same(master, half.float())


def test_writing_the_old_values_back_is_an_edit_too(device):
    (half,), (master,) = pairs(device, [(16,)])
    mirror, old = Mirror([half], [master]), half.clone()
    half.zero_()
    mirror.adopt()
    half.copy_(old)
    mirror.adopt()
    assert_same(master, old.float())


def test_reading_one_pair_changes_nothing_and_writing_one_sets_both(device):
    halves, masters = pairs(device)
    mirror, before = Mirror(halves, masters), copies(masters)
    halves[2].fill_(30)  # no master rounds to this; one that did would keep its low bits
    masters[5].fill_(0.1)
    assert_same(mirror.read(2), torch.full_like(masters[2], 30))
    assert_same(mirror.read(5), masters[5])
    assert_same(masters[2], before[2])
    mirror.write(2, before[2] * 1.1)
    mirror.adopt()
    assert_same([halves[2], masters[2]], [(before[2] * 1.1).half(), before[2] * 1.1])


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_long_tensors_keep_edits_of_each_side_in_different_places(real_device, dtype):
    (half,), (master,) = pairs(real_device, [(2**20 + 77,)], dtype)
    mirror, expected = Mirror([half], [master]), master.clone()
    half[-1] = expected[-1] = 5
    master[2**19] = expected[2**19] = 7.001
    mirror.adopt()
    mirror.publish()
    assert_same([master, half], [expected, expected.to(dtype)])


def test_kernels_and_twins_take_the_same_checksums(kernel_device):
    halves, masters = pairs(kernel_device)
    mirror = Mirror(halves, masters)
    torch._foreach_add_(masters, 1)
    edited = copies(masters)
    with forced_backend("torch"):
        mirror.adopt()
    assert_same(masters, edited)
