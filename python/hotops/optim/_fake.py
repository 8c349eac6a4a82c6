"""Output shapes of the optimizer ops, for torch.compile and the meta device."""

from typing import Any

import torch
from torch import Tensor

from hotops._fake import register_fake


@register_fake("hotops::_merge_rows")
def _merge_rows(rows: Tensor, values: Tensor, table_rows: int) -> tuple[Tensor, Tensor]:
    return rows.new_empty(rows.shape), values.new_empty(values.shape, dtype=torch.float32)


@register_fake("hotops::_dense_table_gradient")
def _dense_table_gradient(rows: Tensor, values: Tensor, table_rows: int) -> Tensor:
    return values.new_empty((table_rows, values.shape[1]))


@register_fake("hotops::_sparse_row_adam")
def _sparse_row_adam(*_: Any) -> None:
    return None


@register_fake("hotops::_gradient_norm")
def _gradient_norm(grads: list[Tensor], grad_scale: Tensor | None) -> Tensor:
    return grads[0].new_empty((), dtype=torch.float64)


@register_fake("hotops::_adamw")
def _adamw(*_: Any) -> None:
    return None
