"""The fused linear loss as an output head that FSDP2 shards over two processes."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard

from hotops.nn import LinearCrossEntropyLoss

RANKS = 2


def check_gradients(rank, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    mesh = dist.init_device_mesh("cpu", (RANKS,))
    for reduction in ("mean", "none"):
        torch.manual_seed(0)
        head = LinearCrossEntropyLoss(24, 111, bias=True, reduction=reduction)
        whole = copy.deepcopy(head.linear)
        x, target = torch.randn(RANKS, 37, 24), torch.randint(111, (RANKS, 37))
        F.cross_entropy(whole(x).flatten(0, 1), target.flatten()).backward()
        fully_shard(head, mesh=mesh, reshard_after_forward=True)
        head(x[rank].requires_grad_(), target[rank]).mean().backward()
        torch.testing.assert_close(
            [p.grad.full_tensor() for p in head.parameters()], [p.grad for p in whole.parameters()]
        )
    dist.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_sharded_gradients_are_the_whole_heads(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(check_gradients, ((tmp_path / "store").as_uri(),), RANKS)
