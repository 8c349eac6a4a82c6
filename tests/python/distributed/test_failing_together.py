import pytest
import torch.distributed as dist
from ranks import each_world

from hotops._lockstep import check_agreement, failing_together


def _fail_on_the_last_rank(world):
    group, last = dist.group.WORLD, world.size - 1
    with pytest.raises((KeyError, RuntimeError)) as failure, failing_together(group):
        if dist.get_rank() == last:
            raise KeyError("row 7")
    with failing_together(group):
        check_agreement(group, k=3)
    if world.size > 1:
        with pytest.raises(ValueError, match=f"on k: rank 0 has False, but rank {last} has True"):
            check_agreement(group, m=2, k=dist.get_rank() == last)
    return str(failure.value)


@each_world
def test_one_ranks_error_reaches_all(world):
    last = world.size - 1
    expected = [f"rank {last} failed with KeyError: 'row 7'"] * last + ["'row 7'"]
    assert world.run(_fail_on_the_last_rank) == expected
