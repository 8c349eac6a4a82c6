"""Adam on the rows of an embedding table that a batch has used."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from hotops._private_api import sparse_indices, sparse_values
from hotops.optim import _fake  # noqa: F401  (defines the ops and their fake kernels)
from hotops.optim._row_shard import shard_of

_TABLE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_MOMENTS = ("exp_avg", "exp_avg_sq")

Group = dict[str, Any]


class SparseRowAdam(Optimizer):
    """`torch.optim.SparseAdam`'s update, fused, with float32 moments for any table.

    Only the rows in a table's sparse gradient change. With `rowwise`, a row has one second
    moment, of its mean squared gradient. A 16-bit table is rounded stochastically, so that small
    updates add up; the noise depends on `seed`, the step, and the table's shape and place in this
    optimizer.
    """

    # GradScaler then sets `grad_scale` and `found_inf`, and doesn't wait for the GPU.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        rowwise: bool = False,
        seed: int = 0,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "rowwise": rowwise, "seed": seed}
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            _check_group(param_group)
        except ValueError:
            self.param_groups.pop()
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the rows that have a gradient, and returns what `closure` returns."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        updates = [
            (place, table, table.grad, group)
            for place, (table, group) in enumerate(self._tables())
            if table.grad is not None
        ]
        for _, table, gradient, group in updates:
            if not self._only_creates_state(table, gradient, group):
                _check_gradient(table, gradient, getattr(self, "found_inf", None))
        with torch.no_grad():
            for update in updates:
                self._update(*update)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """As torch's, but a sharded table's moments are DTensors, as the table is in its own."""

        def spread_moments(_: Optimizer, saved: dict[str, Any]) -> None:
            keys = (key for group in saved["param_groups"] for key in group["params"])
            for key, (table, _group) in zip(keys, self._tables(), strict=True):
                if (shard := shard_of(table)) is not None and (state := saved["state"].get(key)):
                    saved["state"][key] = state | {n: shard.spread(state[n]) for n in _MOMENTS}

        with self.register_state_dict_post_hook(spread_moments, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but the moments stay float32, and must fit the tables and `rowwise`."""
        states: dict[Tensor, dict[str, Tensor]] = {}

        def withhold_states(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            # Keep the moments from torch's loader, which would cast them to the table's dtype.
            # That loader still reports groups that differ in size.
            groups = [self.defaults | group for group in saved["param_groups"]]
            for group, saved_group in zip(self.param_groups, groups, strict=False):
                _check_group(saved_group | {"params": []})
                if saved_group["rowwise"] != group["rowwise"]:
                    raise ValueError(
                        f"SparseRowAdam: the state was saved with rowwise={saved_group['rowwise']},"
                        f" but this optimizer has rowwise={group['rowwise']}"
                    )
                for table, key in zip(group["params"], saved_group["params"], strict=False):
                    if saved["state"].get(key):
                        states[table] = _loaded_state(saved["state"][key], table, group["rowwise"])
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(withhold_states),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), True),
        ):
            super().load_state_dict(state_dict)

    def _tables(self) -> Iterator[tuple[Tensor, Group]]:
        return ((table, group) for group in self.param_groups for table in group["params"])

    def _only_creates_state(self, table: Tensor, gradient: Tensor, group: Group) -> bool:
        """torch.distributed.checkpoint asks for the state by a step with zeros, at a rate of 0."""
        return not (gradient.is_sparse or self.state.get(table) or group["lr"] or gradient.any())

    def _update(self, place: int, table: Tensor, gradient: Tensor, group: Group) -> None:
        state = self.state[table]
        if not state:
            for name, shape in _state_shapes(table, group["rowwise"]).items():
                state[name] = torch.zeros(shape, dtype=torch.float32, device=table.device)
        if not gradient.is_sparse:
            return
        noise = f"{group['seed']} {place} {list(table.shape)}"
        if (shard := shard_of(table)) is not None and shard.first:
            noise += f" {shard.first}"
        lr = group["lr"]
        lr_on_gpu = lr if isinstance(lr, Tensor) and not lr.is_cpu else None
        found_inf = _scalar_for(table, getattr(self, "found_inf", None))
        rows, sums = torch.ops.hotops._merge_rows(*_rows_and_values(gradient), len(table))
        state["step"] += 1 if found_inf is None else found_inf == 0
        torch.ops.hotops._sparse_row_adam(
            table,
            state["exp_avg"],
            state["exp_avg_sq"],
            rows,
            sums,
            state["step"],
            float(lr) if lr_on_gpu is None else 1.0,
            _scalar_for(table, lr_on_gpu),
            *map(float, group["betas"]),
            group["eps"],
            zlib.crc32(noise.encode()),
            _scalar_for(table, getattr(self, "grad_scale", None)),
            found_inf,
        )
        torch.autograd.graph.increment_version(table)


def _check_group(group: Group) -> None:
    lr, betas, eps = group["lr"], group["betas"], group["eps"]
    if isinstance(lr, Tensor) and lr.numel() != 1:
        raise ValueError(f"SparseRowAdam: expected lr to have one element, but got {lr.numel()}")
    if not lr >= 0:
        raise ValueError(f"SparseRowAdam: expected lr >= 0, but got {lr}")
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"SparseRowAdam: expected two betas in [0, 1), but got {betas}")
    if not eps > 0:
        raise ValueError(f"SparseRowAdam: expected eps > 0, but got {eps}")
    for option in ("weight_decay", "maximize"):
        if group.get(option):
            raise ValueError(f"SparseRowAdam has no {option}, but got {group[option]}")
    for table in group["params"]:
        if table.dim() != 2 or table.dtype not in _TABLE_DTYPES:
            raise ValueError(
                "SparseRowAdam: expected float32, float16 or bfloat16 tables of shape [rows, dim], "
                f"but got a {table.dtype} parameter of shape {list(table.shape)}"
            )
        if table.layout != torch.strided or not table.is_contiguous():
            raise ValueError("SparseRowAdam: expected dense, contiguous tables")


def _check_gradient(table: Tensor, gradient: Tensor, found_inf: Tensor | None) -> None:
    if not gradient.is_sparse:
        raise RuntimeError(
            f"SparseRowAdam: the table of shape {list(table.shape)} has a dense gradient. Build "
            "its embedding with sparse=True and use the weight nowhere else, or give it to "
            "torch.optim.Adam"
        )
    if found_inf is not None and shard_of(table) is not None:
        raise RuntimeError(
            "SparseRowAdam: a GradScaler would see an overflow of a sharded table on one rank "
            "only. Use bfloat16 autocast, which needs no scaler"
        )
    # GradScaler would read its scale on the host without waiting for the copy from the GPU.
    if table.is_cpu and found_inf is not None and not found_inf.is_cpu:
        raise RuntimeError(
            "SparseRowAdam: a GradScaler on the GPU can't scale a table in host memory. "
            "Use bfloat16 autocast, which needs no scaler"
        )


def _state_shapes(table: Tensor, rowwise: bool) -> dict[str, list[int]]:
    shape = list(table.shape)
    return {"step": [], "exp_avg": shape, "exp_avg_sq": shape[:1] if rowwise else shape}


def _loaded_state(saved: dict[str, Any], table: Tensor, rowwise: bool) -> dict[str, Tensor]:
    state = {}
    for name, shape in _state_shapes(table, rowwise).items():
        if name not in saved:
            raise ValueError(f"SparseRowAdam: the saved state has no {name}, only {list(saved)}")
        value = torch.as_tensor(saved[name])
        if name in _MOMENTS and (shard := shard_of(table)) is not None:
            value = shard.block_of(f"SparseRowAdam's saved {name}", value)
        if list(value.shape) != shape:
            raise ValueError(
                f"SparseRowAdam: expected a saved {name} of shape {shape}, "
                f"but got {list(value.shape)}"
            )
        state[name] = value.to(table.device, torch.float32).contiguous()
    return state


def _rows_and_values(gradient: Tensor) -> tuple[Tensor, Tensor]:
    indices, values = sparse_indices(gradient), sparse_values(gradient)
    if gradient.sparse_dim() == 2:  # Single elements: each becomes a row with zeros around it.
        zeros = values.new_zeros(len(values), gradient.shape[1])
        values = zeros.scatter_(1, indices[1, :, None], values[:, None])
    return indices[0], values


def _scalar_for(table: Tensor, scalar: Tensor | None) -> Tensor | None:
    if scalar is None:
        return None
    return scalar.to(table.device, torch.float32, non_blocking=not table.is_cpu).reshape(())
