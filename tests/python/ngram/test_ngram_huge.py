"""Batches of more than 2^31 elements. Huge tables, gates and mixes are with their ops' tests."""

import pytest
import torch
from hash_oracle import formula, make_hasher, op_arguments, random_ids
from sparse_gradients import Float64Adam, sparse_gradient

from huge_tensors import assert_repeats, repeated, repeats_past

ops = torch.ops.hotops
# With and without packed loads.
each_width = pytest.mark.parametrize("width", [64, 65])


def test_hash_of_more_positions(device, limit):
    hasher, ids = make_hasher(device, orders=(2,), heads=1), random_ids(7, 73, dtype=torch.int32)
    repeats = repeats_past(limit, ids)
    assert_repeats(hasher(repeated(ids, repeats, device)), formula(hasher, ids), repeats)


@each_width
def test_lookup(device, limit, width):
    hasher, ids = make_hasher(device, table_size=101), random_ids(7, 19)
    table = torch.randn(int(hasher.primes.sum()), width).bfloat16()
    rows = formula(hasher, ids)[:, :, 0]
    repeats = repeats_past(limit, table[rows])
    arguments = op_arguments(hasher, repeated(ids, repeats, device))
    output, kept_rows = ops._ngram_lookup(table.to(device), 0, True, **arguments)
    assert_repeats(output, table[rows].flatten(2), repeats)
    assert_repeats(kept_rows, rows, repeats)


@each_width
@pytest.mark.parametrize("run", [1, 130], ids=["distinct", "whole_tiles"])
def test_merge_and_scatter(device, limit, width, run):
    block = torch.randint(-8, 9, (7 * run, width)).bfloat16()  # Integers sum exactly.
    repeats = repeats_past(limit, block)
    values, table_rows = repeated(block, repeats, device), 7 * repeats
    ascending = torch.arange(table_rows, device=device)
    rows = ascending.flip(0).repeat_interleave(run)
    sums = torch.zeros(7, run, width)
    sums[:, 0] = block.float().view(7, run, width).sum(1).flip(0)

    merged_rows, merged_sums = ops._merge_rows(rows, values, table_rows)
    assert torch.equal(merged_rows[::run], ascending)
    assert (merged_rows.view(-1, run)[:, 1:] == -1).all()
    assert_repeats(merged_sums, sums, repeats)
    del merged_sums
    gradient = ops._dense_table_gradient(rows, values, table_rows)
    assert_repeats(gradient, sums[:, 0].bfloat16(), repeats)


@pytest.mark.parametrize(("width", "rowwise"), [(64, False), (65, True)])
def test_adam_on_every_row(device, limit, width, rowwise):
    block = torch.randn(7, width)
    gradient = sparse_gradient(block, rows=torch.arange(7).flip(0))
    oracle = Float64Adam(block, 0.1, rowwise=rowwise)
    oracle.step(gradient)

    repeats = repeats_past(limit, block)
    table, sums = repeated(block, repeats, device), repeated(gradient._values(), repeats, device)
    mean, square = torch.zeros_like(table), table.new_zeros(len(table) if rowwise else table.shape)
    rows, step = torch.arange(len(table), device=device).flip(0), table.new_ones(())
    ops._sparse_row_adam(
        table, mean, square, rows, sums, step, 0.1, None, 0.9, 0.999, 1e-8, 0, None, None
    )
    for result, exact in [(table, oracle.table), (mean, oracle.mean), (square, oracle.square)]:
        torch.testing.assert_close(result[:7].cpu(), exact.float().squeeze(1), rtol=1e-5, atol=1e-7)
        assert_repeats(result, result[:7], repeats)
