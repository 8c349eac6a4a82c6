"""Wide rows on a GPU, or a partition of one, that takes only a few blocks in a cluster."""

import pytest
import torch
from nn_cases import OPS
from nn_oracle import assert_matches, each_shape

from hotops import _C


@pytest.fixture(params=[2, 3, 7])
def small_clusters(request):
    _C.set_cluster_limit(request.param)
    yield
    _C.set_cluster_limit(2**30)


@each_shape([(9, 16385), (9, 50257), (3, 131072), (2, 524288)])
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "softmax", "cross_entropy"])
def test_wide_rows(cuda, small_clusters, name, shape):
    op = OPS[name]
    assert_matches(op.ours, op.reference, *op.random_inputs(shape, cuda, torch.bfloat16))
