"""NGramHasher: token ids in, rows of n-gram tables out."""

import json
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_variadic

from hotops._native import _C
from hotops.ngram import _fake  # noqa: F401  (registers the fake kernel)
from hotops.ngram._constants import choose_primes, draw_multipliers

_MAX_ORDER = 8
_MAX_TABLE_SIZE = 2**40
_MAX_INT64 = 2**63 - 1


class NGramHasher(torch.nn.Module):
    """Hashes each position's last few tokens into rows of one embedding table for each layer.

    Args:
        vocab_size: How many raw ids there are. By default, the length of `token_map`.
        token_map: Each raw id's compressed id, from `compress_vocab`. Without it, raw ids are
            hashed.
        orders: The lengths of the n-grams, each from 1 to 8.
        heads: How many rows each order gives.
        table_size: The least number of rows for a head: one int, or one for each order.
        layer_ids: The layers to hash for. Each id seeds its layer's multipliers.
        pad_id: The raw id that is read before a sequence's start.
        seed: Seeds the multipliers.
        scheme: Whose formula to follow. Only "deepseek" is supported.
        eos_id: Must be None, since DeepSeek's scheme does not look for the ends of documents.
        id_bound: A bound above all compressed ids; by default, the largest plus one. The
            multipliers depend on it, so pass 2**bits with an xxhash map that may grow.

    A checkpoint's multipliers, primes, offsets and token map replace the module's. If any other
    setting differs, loading fails and names it.
    """

    multipliers: Tensor
    primes: Tensor
    offsets: Tensor
    token_map: Tensor | None

    def __init__(
        self,
        vocab_size: int | None = None,
        token_map: Tensor | Sequence[int] | None = None,
        *,
        orders: Sequence[int] = (2, 3),
        heads: int = 8,
        table_size: int | Sequence[int] = 646_400,
        layer_ids: Sequence[int] = (0,),
        pad_id: int = 0,
        seed: int = 0,
        scheme: str = "deepseek",
        eos_id: int | None = None,
        id_bound: int | None = None,
    ) -> None:
        super().__init__()
        if scheme != "deepseek":
            raise ValueError(f"expected scheme to be 'deepseek', but got {scheme!r}")
        if eos_id is not None:
            raise ValueError(
                "scheme 'deepseek' takes no eos_id: pass cu_seqlens to separate packed documents"
            )
        if token_map is not None:
            token_map = _checked_token_map(token_map, vocab_size)
            vocab_size = len(token_map)
        elif vocab_size is None:
            raise ValueError("expected vocab_size or token_map, but got neither")

        self.scheme = scheme
        self.vocab_size = _checked_int("vocab_size", vocab_size, 1)
        self.pad_id = _checked_int("pad_id", pad_id, 0, self.vocab_size - 1)
        self.heads = _checked_int("heads", heads, 1)
        self.orders = _checked_distinct("orders", orders, 1, _MAX_ORDER)
        self.layer_ids = _checked_distinct("layer_ids", layer_ids, 0)
        seed = _checked_int("seed", seed, 0)
        id_count = self.vocab_size if token_map is None else int(token_map.max()) + 1
        id_bound = _checked_int(
            "id_bound", id_count if id_bound is None else id_bound, id_count, _MAX_INT64 + 1
        )
        table_sizes = _checked_table_sizes(table_size, len(self.orders))

        multipliers = [
            draw_multipliers(seed, layer_id, max(self.orders), id_bound)
            for layer_id in self.layer_ids
        ]
        primes = np.array(choose_primes(table_sizes, self.heads, len(self.layer_ids)), np.int64)
        self.register_buffer("token_map", token_map)
        # Kept outside torch, so that they outlive a start on the meta device.
        self._initial = {
            "multipliers": np.array(multipliers, np.int64),
            "primes": primes,
            "offsets": primes.cumsum(1) - primes,
            # JSON, as bytes, because formats such as safetensors hold nothing but tensors.
            "_settings_json": np.frombuffer(json.dumps(self._settings()).encode(), np.uint8),
        }
        if token_map is not None:
            self._initial["token_map"] = token_map.numpy().astype(np.int64)
        for name, values in self._initial.items():
            self.register_buffer(name, torch.tensor(values))

    def reset_parameters(self) -> None:
        """Puts back the constants that the constructor chose."""
        for name, values in self._initial.items():
            self.get_buffer(name).copy_(torch.tensor(values, device="cpu"))

    def forward(
        self,
        input_ids: Tensor,
        *,
        cu_seqlens: Tensor | None = None,
        mask: Tensor | None = None,
        history: Tensor | None = None,
    ) -> Tensor:
        """Returns int64 table rows, offsets included: [batch, seq, layers, len(orders) * heads].

        Args:
            input_ids: Raw ids, int32 or int64, [batch, seq].
            cu_seqlens: Where each packed document starts in the flattened batch, and where the
                last one ends. Documents then take the place of rows.
            mask: [batch, seq]. A position that is zero here reads as pad, with all before it.
            history: The max(orders) - 1 raw ids before each row or document, oldest first.
        """
        # A call is mostly overhead, so it avoids Module.__getattr__ and, where it can, torch.ops.
        buffers: dict[str, Any] = self._buffers
        arguments = (
            input_ids,
            buffers["multipliers"],
            buffers["primes"],
            buffers["offsets"],
            buffers["token_map"],
            self.orders,
            self.vocab_size,
            self.pad_id,
            cu_seqlens,
            mask,
            history,
        )
        if not (
            is_compiling() or has_torch_function_variadic(input_ids, cu_seqlens, mask, history)
        ):
            try:
                return _C.ngram_hash(*arguments)
            except TypeError:
                pass  # The op's error names the argument.
        table_rows: Tensor = torch.ops.hotops.ngram_hash.default(*arguments)
        return table_rows

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._settings().items())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "NGramHasher":
        was_meta = self.multipliers.is_meta
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if was_meta:
            self.reset_parameters()
        return self

    def _settings(self) -> dict[str, object]:
        """All that shapes the hash and that a checkpoint cannot replace."""
        return {
            "scheme": self.scheme,
            "vocab_size": self.vocab_size,
            "has_token_map": self.token_map is not None,
            "orders": list(self.orders),
            "heads": self.heads,
            "layer_ids": list(self.layer_ids),
            "pad_id": self.pad_id,
        }

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        if conflicts := self._conflicts_with(state_dict, prefix):
            error_msgs.extend(conflicts)
            return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _conflicts_with(self, state_dict: dict[str, Any], prefix: str) -> list[str]:
        dtypes = {prefix + name: buffer.dtype for name, buffer in self.named_buffers()}
        # Loading would cast them back, but a float has already rounded the multipliers.
        conflicts = [
            f"{key} is {found} in the checkpoint, but {dtype} in the module"
            for key, dtype in dtypes.items()
            if key in state_dict
            and (found := getattr(state_dict[key], "dtype", type(state_dict[key]))) != dtype
        ]
        if conflicts:
            return conflicts
        missing = [key for key in dtypes if key not in state_dict]
        if 0 < len(missing) < len(dtypes):
            conflicts.append(f"the checkpoint holds only part of the hash: it lacks {missing}")
        multipliers = state_dict.get(prefix + "multipliers")
        if multipliers is not None and not multipliers.is_meta and not (multipliers % 2).all():
            conflicts.append(
                f"{prefix}multipliers must be odd: averaging the model's buffers has rounded them"
            )
        encoded = state_dict.get(prefix + "_settings_json")
        if encoded is not None and not encoded.is_meta:
            saved = json.loads(bytes(encoded.tolist()))
            conflicts += [
                f"{prefix}{name} is {saved.get(name)} in the checkpoint, but {value} in the module"
                for name, value in self._settings().items()
                if saved.get(name) != value
            ]
        return conflicts


def _checked_int(name: str, value: int, low: int, high: int = _MAX_INT64) -> int:
    if not hasattr(value, "__index__") or getattr(value, "ndim", 0) > 0:
        raise TypeError(f"expected {name} to be an integer, but got {value!r}")
    value = operator.index(value)
    if not low <= value <= high:
        bounds = f"at least {low}" if value < low and high >= _MAX_INT64 else f"{low} to {high}"
        raise ValueError(f"expected {name} to be {bounds}, but got {value}")
    return value


def _checked_distinct(
    name: str, values: Sequence[int], low: int, high: int = _MAX_INT64
) -> tuple[int, ...]:
    if not isinstance(values, Iterable):
        raise TypeError(f"expected {name} to be a sequence of integers, but got {values!r}")
    checked = tuple(_checked_int(f"each of {name}", value, low, high) for value in values)
    if not checked or len(set(checked)) < len(checked):
        raise ValueError(f"expected one or more distinct {name}, but got {checked}")
    return checked


def _checked_table_sizes(table_size: int | Sequence[int], order_count: int) -> list[int]:
    sizes = list(table_size) if isinstance(table_size, Iterable) else [table_size] * order_count
    if len(sizes) != order_count:
        raise ValueError(
            f"expected one table_size, or one for each of {order_count} orders, but got {sizes}"
        )
    return [_checked_int("table_size", size, 1, _MAX_TABLE_SIZE) for size in sizes]


def _checked_token_map(token_map: Tensor | Sequence[int], vocab_size: int | None) -> Tensor:
    ids = torch.as_tensor(token_map, device="cpu")
    if ids.dim() != 1 or len(ids) == 0 or ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            "expected token_map to be int32 or int64 of shape [vocab], "
            f"but got {ids.dtype} of shape {list(ids.shape)}"
        )
    if vocab_size not in (None, len(ids)):
        raise ValueError(f"vocab_size is {vocab_size}, but token_map has {len(ids)} entries")
    if ids.min() < 0:
        raise ValueError(f"expected no negative id in token_map, but got {int(ids.min())}")
    return ids
