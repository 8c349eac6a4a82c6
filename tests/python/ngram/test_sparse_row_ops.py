"""The two ops under SparseRowAdam, called directly."""

import pytest
import torch
from sparse_gradients import assert_equal

import hotops  # noqa: F401  (defines the ops)

ERRORS = (RuntimeError, ValueError, TypeError, IndexError)


def merge_rows(*arguments):
    return torch.ops.hotops._merge_rows(*arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "count, table_rows, dim",
    [
        (0, 5, 4),
        (1, 1, 1),
        (989, 1, 19),
        (989, 256, 64),
        (989, 257, 111),
        (9001, 3, 8),
        (9001, 5000, 3),
        (111, 7, 1030),
        (111, 2**40, 16),
    ],
)
def test_merge_rows_equals_brute_force(device, count, table_rows, dim, dtype):
    rows = torch.randint(table_rows, (count,))
    rows[::5] = table_rows - 1
    values = torch.randint(-8, 9, (count, dim)).float()  # Integers sum exactly in any order.
    expected_rows, expected_sums = torch.full_like(rows, -1), torch.zeros_like(values)
    for row in set(rows.tolist()):
        place = (rows < row).sum()
        expected_rows[place], expected_sums[place] = row, values[rows == row].sum(0)
    merged = merge_rows(rows.to(device), values.to(device, dtype), table_rows)
    assert_equal([tensor.cpu() for tensor in merged], [expected_rows, expected_sums])


def test_merge_rows_gives_the_same_bits_for_any_layout(device):
    rows = torch.randint(4, (2 * 5000,), device=device)[::2]
    wide = torch.randn(5000, 17, device=device)
    values = wide[:, 1:]
    misaligned = wide.new_empty(values.numel() + 1)[1:].view(values.shape).copy_(values)
    expected = merge_rows(rows.contiguous(), values.contiguous(), 4)
    for layout in (values, values.T.contiguous().T, misaligned):
        assert_equal(merge_rows(rows, layout, 4), expected)


@pytest.mark.parametrize(
    "rows, values, table_rows, named",
    [
        (torch.zeros(3), torch.ones(3, 2), 5, "rows"),
        (torch.zeros(3, 1).long(), torch.ones(3, 2), 5, "rows"),
        (torch.zeros(3).long(), torch.ones(4, 2), 5, "rows"),
        (torch.zeros(3).long(), torch.ones(3), 5, "values"),
        (torch.zeros(3).long(), torch.ones(3, 2).long(), 5, "values"),
        (torch.zeros(3).long(), torch.ones(3, 2), -1, "table_rows"),
    ],
)
def test_merge_rows_names_a_bad_argument(device, rows, values, table_rows, named):
    with pytest.raises(ERRORS, match=rf"\b{named}\b"):
        merge_rows(rows.to(device), values.to(device), table_rows)


def adam_arguments(device, **changes):
    arguments = {
        "table": torch.ones(5, 4),
        "exp_avg": torch.zeros(5, 4),
        "exp_avg_sq": torch.zeros(5, 4),
        "rows": torch.tensor([1, -1, 4]),
        "sums": torch.ones(3, 4),
        "step": torch.tensor(1.0),
        "lr": 0.5,
        "lr_scale": torch.tensor([0.5]),
        "beta1": 0.5,
        "beta2": 0.75,
        "eps": 0.25,
        "seed": 0,
        "grad_scale": torch.tensor(2.0),
        "found_inf": torch.tensor(0.0),
    } | changes
    return {
        name: value.to(device) if isinstance(value, torch.Tensor) else value
        for name, value in arguments.items()
    }


def test_adam_by_hand(device):
    arguments = adam_arguments(device)
    torch.ops.hotops._sparse_row_adam(**arguments)
    # Both the mean and the root of the square are 1/4, and the bias corrections cancel.
    expected = torch.tensor([1, 0.875, 1, 1, 0.875], device=device)
    torch.testing.assert_close(arguments["table"], expected[:, None].expand(5, 4))


@pytest.mark.parametrize(
    "name, value",
    [
        ("table", torch.ones(5, 4).double()),
        ("table", torch.ones(4, 5).T),
        ("table", torch.ones(20)),
        ("exp_avg", torch.zeros(5, 4).half()),
        ("exp_avg", torch.zeros(4, 4)),
        ("exp_avg", torch.zeros(4, 5).T),
        ("exp_avg_sq", torch.zeros(4)),
        ("exp_avg_sq", torch.zeros(5, 3)),
        ("exp_avg_sq", torch.zeros(5).double()),
        ("rows", torch.tensor([1, -1, 4]).int()),
        ("sums", torch.ones(2, 4)),
        ("sums", torch.ones(3, 5)),
        ("sums", torch.ones(3, 4).half()),
        ("step", torch.tensor(1)),
        ("step", torch.ones(2)),
        ("lr_scale", torch.ones(2)),
        ("grad_scale", torch.ones(0)),
        ("found_inf", torch.tensor(False)),
    ],
)
def test_adam_names_a_bad_argument(device, name, value):
    with pytest.raises(ERRORS, match=rf"\b{name}\b"):
        torch.ops.hotops._sparse_row_adam(**adam_arguments(device, **{name: value}))


@pytest.mark.parametrize("row", [5, -2, 2**32 + 1])
def test_a_row_outside_the_table_is_an_error(row):
    rows = torch.tensor([1, 2, row])
    with pytest.raises(ERRORS, match="row"):
        merge_rows(rows, torch.ones(3, 4), 5)
    if row > 0:
        with pytest.raises(ERRORS, match="row"):
            torch.ops.hotops._sparse_row_adam(**adam_arguments("cpu", rows=rows))


@pytest.mark.parametrize(
    "name", ["exp_avg", "exp_avg_sq", "rows", "sums", "step", "lr_scale", "grad_scale", "found_inf"]
)
def test_adam_names_a_tensor_on_another_device(cuda, name):
    arguments = adam_arguments(cuda)
    with pytest.raises(ERRORS, match=rf"\b{name}\b"):
        torch.ops.hotops._sparse_row_adam(**arguments | {name: arguments[name].cpu()})


def test_both_pass_opcheck(device):
    arguments = adam_arguments(device)
    torch.library.opcheck(torch.ops.hotops._sparse_row_adam, tuple(arguments.values()))
    torch.library.opcheck(
        torch.ops.hotops._merge_rows, (arguments["rows"].abs(), arguments["sums"], 5)
    )
