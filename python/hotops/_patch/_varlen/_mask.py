"""The attention mask that a patched model's layers get, and the attention that reads it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from hotops._patch._stock import is_stock
from hotops._patch._transfers import Array
from hotops._private_api import (
    has_saved_tensor_hooks,
    make_wrapper_tensor,
    map_only,
    tensor_version,
    without_subclass_functions,
)

# Whoever calls these reads no values.
_METADATA = {"shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad_fn", "is_leaf"}
_METADATA |= {"is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "__set__", "__len__"}
_METADATA |= {"size", "dim", "numel", "get_device", "is_floating_point", "is_complex"}
# Options of transformers' attention functions that change the scores.
_SCORE_OPTIONS = ("softcap", "s_aux", "position_bias")
_TABLE_CLASS = "transformers.modeling_utils", "AttentionInterface"
_SDPA = nn.functional.scaled_dot_product_attention


class Attends(Protocol):
    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float | None
    ) -> Tensor | None: ...


class LazyMask(Tensor):
    """A boolean [rows, 1, length, length] mask that is built only if something reads its values.

    `attend` and SDPA go by its sequences instead, if it has them.
    """

    hotops_sequences: Attends | None
    window: int | None
    build: Callable[[], Tensor]
    padding: Array | None = None  # The 2-D mask on the host, for a stack that is yet to drop it.
    dense: Tensor | None = None
    dense_version = 0
    is_used = False  # By attention.

    def __new__(
        cls,
        shape: tuple[int, int],
        device: torch.device,
        window: int | None,
        sequences: Attends | None,
        build: Callable[[], Tensor],
    ) -> "LazyMask":
        rows, length = shape
        layout = torch.empty(rows, 1, length, length, dtype=torch.bool, device="meta")
        mask: LazyMask = make_wrapper_tensor(cls, layout, device)
        mask.window, mask.hotops_sequences, mask.build = window, sequences, build
        return mask

    def __init__(self, *args: Any) -> None:
        pass

    def built(self) -> Tensor:
        if self.dense is None:
            with torch.inference_mode(False):  # So that it counts its changes.
                self.dense = self.build()
            self.dense_version = tensor_version(self.dense)
            # A hook may be offloading a checkpoint's arguments. The second run then gets a dense
            # copy, and the first has to save the same tensors.
            if has_saved_tensor_hooks() and not self.is_used:
                self.hotops_sequences = None
        return self.dense

    def use(self) -> Attends | None:
        """Its sequences, unless other code has edited its values."""
        self.is_used = True
        is_edited = self.dense is not None and tensor_version(self.dense) != self.dense_version
        return None if is_edited else self.hotops_sequences

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if (getattr(func.__self__, "__name__", "") if name == "__get__" else name) in _METADATA:
            with without_subclass_functions():
                return func(*args, **kwargs)
        if name == "detach":  # As a reentrant checkpoint does to its arguments.
            return args[0]
        if name == "__getitem__" and _takes_all(*args):
            return args[0]
        if func is _SDPA and (output := _instead_of_sdpa(*args, **kwargs)) is not None:
            return output.transpose(1, 2)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = map_only(cls, cls.built, (args, kwargs or {}))
        return func(*args, **kwargs)


def _takes_all(mask: Tensor, index: Any) -> bool:
    items = index if type(index) is tuple else (index,)
    if not all(item is Ellipsis or type(item) is slice for item in items):
        return False
    return torch.empty(mask.shape, device="meta")[index].shape == mask.shape


def _sequences_of(mask: Any) -> Attends | None:
    """Under torch.compile the mask is an ordinary tensor, which is dropped if nothing reads it."""
    return mask.use() if type(mask) is LazyMask else getattr(mask, "hotops_sequences", None)


def _instead_of_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    **options: Any,
) -> Tensor | None:
    sequences = None if is_causal else _sequences_of(attn_mask)
    return None if sequences is None else sequences.attention(query, key, value, dropout_p, scale)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """As transformers' `sdpa_attention_forward`, which copies grouped heads if there is a mask."""
    sequences = None if attention_mask is None else _sequences_of(attention_mask)
    if sequences is not None and all(kwargs.get(name) is None for name in _SCORE_OPTIONS):
        output = sequences.attention(query, key, value, dropout, scaling)
        if output is not None:
            return output, None
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    return sdpa_attention_forward(
        module, query, key, value, attention_mask, dropout=dropout, scaling=scaling, **kwargs
    )


def stock_sdpa(table: Any) -> Any:
    """The table's function for SDPA, or None if the user has registered another."""
    sdpa, home = table.get("sdpa"), "transformers.integrations.sdpa_attention"
    return sdpa if is_stock(sdpa, "sdpa_attention_forward", home) else None


class _Registry:
    """Stands for transformers' table of attention functions."""

    def __init__(self, table: Any) -> None:
        self._table = table
        self._sdpa = stock_sdpa(table)

    def get_interface(self, *args: Any, **kwargs: Any) -> Any:
        function = self._table.get_interface(*args, **kwargs)
        return attend if function is self._sdpa else function

    def __getitem__(self, name: str) -> Any:
        return self._table[name]

    def __contains__(self, name: str) -> bool:
        return name in self._table

    def __getattr__(self, name: str) -> Any:
        return getattr(self._table, name)


@dataclass(frozen=True)
class _TableRule:
    summary = "variable-length attention"

    def instead_of(self, theirs: Any) -> Any:
        return _Registry(theirs)


class _Table(NamedTuple):
    """An entry of `Block.functions`, which has to be hashable. The table itself is not."""

    name: str
    table: Any
    rule: _TableRule

    def __hash__(self) -> int:
        return hash(self.name)


def attention_tables(named: dict[str, Any]) -> tuple[_Table, ...]:
    """Those of a forward's globals through which it finds its attention function."""
    return tuple(
        _Table(name, value, _TableRule())
        for name, value in named.items()
        if (type(value).__module__, type(value).__name__) == _TABLE_CLASS
    )
