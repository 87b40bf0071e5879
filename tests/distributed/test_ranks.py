"""The harness that the distributed tests stand on must be able to fail."""

import pytest
import torch
import torch.distributed as dist

from support.ranks import TWO, on_ranks, run


@on_ranks
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ranks_form_one_group(rank, dtype):
    total = torch.tensor(rank.index + 1, dtype=dtype, device=rank.device)
    dist.all_reduce(total)
    assert total == rank.size * (rank.size + 1) // 2


def test_a_failure_on_one_rank_fails_the_test_and_spoils_no_other():
    def body(rank):
        assert rank.index == 0
        dist.barrier()

    with pytest.raises(pytest.fail.Exception, match="rank 1"):
        run(TWO, body)
    assert run(TWO, lambda rank: rank.gather(rank.index)) == [[0, 1], [0, 1]]
