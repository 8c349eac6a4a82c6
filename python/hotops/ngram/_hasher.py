"""NGramHasher: token ids in, rows of n-gram tables out."""

import json
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_variadic

from hotops._arguments import MAX_INT64, checked_int
from hotops._native import _C
from hotops._private_api import own_buffers, replace_buffers
from hotops.ngram import _fake  # noqa: F401  (registers the fake kernel)
from hotops.ngram._averaging import was_rounded
from hotops.ngram._checkpoints import TableSize, find_conflicts
from hotops.ngram._constants import (
    MAX_TABLE_SIZE,
    checked_constant,
    checked_distinct,
    checked_table_sizes,
    checked_token_map,
    choose_primes,
    deepseek_multipliers,
    qwen_multipliers,
)
from hotops.ngram._guarded_buffers import GuardedBuffers
from hotops.ngram._transformers.pretrained import FinishesLoading

_MAX_ORDER = 8
_CONSTANTS = ("multipliers", "primes", "offsets", "token_map", "_settings_json")


class NGramHasher(FinishesLoading):
    """Hashes each position's last few tokens into rows of one embedding table for each layer.

    Args:
        vocab_size: How many raw ids there are. By default, the length of `token_map`.
        token_map: Each raw id's compressed id, from `compress_vocab`. Without it, raw ids are
            hashed.
        orders: The lengths of the n-grams, each from 1 to 8.
        heads: How many rows each order gives.
        table_size: The least number of rows for a head: one int, or one for each order.
        layer_ids: The layers to hash for. A layer's id (for "qwen", its place in this list)
            seeds its multipliers.
        pad_id: The raw id that is read before a sequence's start. For "qwen" it is `eos_id`.
        seed: Seeds the multipliers.
        scheme: Whose formula to follow: "deepseek" or "qwen".
        eos_id: For "qwen", the end-of-text id: no n-gram reaches back past one. Of a list, as a
            model's config may give, only the first counts, as in transformers.
        id_bound: A bound above all compressed ids; by default, the largest plus one. The
            multipliers depend on it, so pass 2**bits with an xxhash map that may grow.
        multipliers, primes, offsets: A checkpoint's constants, in place of the derived ones.

    A checkpoint's multipliers, primes, offsets and token map replace the module's. If any other
    setting differs, loading fails and names it.
    """

    multipliers: Tensor
    primes: Tensor
    offsets: Tensor
    token_map: Tensor | None
    # The tables that were sized for these primes, which a checkpoint must therefore fit.
    _tables: tuple[TableSize, ...] = ()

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
        eos_id: int | Sequence[int] | None = None,
        id_bound: int | None = None,
        multipliers: Tensor | ArrayLike | None = None,
        primes: Tensor | ArrayLike | None = None,
        offsets: Tensor | ArrayLike | None = None,
    ) -> None:
        super().__init__()
        if isinstance(eos_id, Sequence):
            if not eos_id:
                raise ValueError("expected eos_id to hold at least one id, but it is empty")
            eos_id = eos_id[0]
        _check_scheme(scheme, token_map is not None, pad_id, eos_id)
        if token_map is not None:
            token_map = checked_token_map(token_map, vocab_size)
            vocab_size = len(token_map)
        elif vocab_size is None:
            raise ValueError("expected vocab_size or token_map, but got neither")

        self.scheme = scheme
        self.vocab_size = checked_int("vocab_size", vocab_size, 1)
        if eos_id is not None:
            pad_id = checked_int("eos_id", eos_id, 0, self.vocab_size - 1)
        self.pad_id = checked_int("pad_id", pad_id, 0, self.vocab_size - 1)
        self.heads = checked_int("heads", heads, 1)
        self.orders = checked_distinct("orders", orders, 1, _MAX_ORDER)
        self.layer_ids = checked_distinct("layer_ids", layer_ids, 0)
        seed = checked_int("seed", seed, 0)
        id_count = self.vocab_size if token_map is None else int(token_map.max()) + 1
        id_bound = checked_int(
            "id_bound", id_count if id_bound is None else id_bound, id_count, MAX_INT64 + 1
        )
        table_sizes = checked_table_sizes(table_size, len(self.orders))

        layers, span = len(self.layer_ids), max(self.orders)
        if multipliers is None and scheme == "qwen":
            multipliers = [qwen_multipliers(seed, i, span, id_bound) for i in range(layers)]
        elif multipliers is None:
            multipliers = [deepseek_multipliers(seed, i, span, id_bound) for i in self.layer_ids]
        largest = MAX_INT64 // max(1, id_count - 1)
        multipliers = checked_constant("multipliers", multipliers, (layers, span), 1, largest)
        if not (multipliers % 2).all():
            raise ValueError(f"expected odd multipliers, but got {multipliers.tolist()}")

        shape = (layers, len(self.orders) * self.heads)
        if primes is None:
            primes = choose_primes(table_sizes, self.heads, layers)
        primes = checked_constant("primes", primes, shape, 1, 2 * MAX_TABLE_SIZE)
        if offsets is None:
            offsets = primes.cumsum(1) - primes
        offsets = checked_constant("offsets", offsets, shape, 0, MAX_INT64 // 2)

        replace_buffers(self, GuardedBuffers({}))
        self.register_buffer("token_map", token_map)
        # NumPy arrays, so that the values survive construction on the meta device.
        self._initial = {
            "multipliers": multipliers,
            "primes": primes,
            "offsets": offsets,
            # JSON, as bytes, because formats such as safetensors hold nothing but tensors.
            "_settings_json": np.frombuffer(json.dumps(self._settings()).encode(), np.uint8),
        }
        if token_map is not None:
            self._initial["token_map"] = token_map.numpy().astype(np.int64)
        for name, values in self._initial.items():
            self.register_buffer(name, torch.tensor(values))

    @property
    def eos_id(self) -> int | None:
        return self.pad_id if self.scheme == "qwen" else None

    def reset_parameters(self) -> None:
        """Puts back the constants that the constructor chose."""
        for name, values in self._initial.items():
            own_buffers(self)[name].copy_(torch.tensor(values, device="cpu"))

    def __getattr__(self, name: str) -> Any:
        buffers = None if is_compiling() or name not in _CONSTANTS else own_buffers(self)
        if isinstance(buffers, GuardedBuffers) and name in buffers:
            return buffers.guarded(name)
        return super().__getattr__(name)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Assignment comes here too. An average of a constant leaves the constant in place."""
        buffers = own_buffers(self)
        is_loading = self._is_loading(name, tensor)
        if is_loading or not isinstance(buffers, GuardedBuffers) or buffers.accepts(name, tensor):
            super().register_buffer(name, tensor, persistent)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        replace_buffers(self, GuardedBuffers(own_buffers(self)))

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
        arguments = self._op_arguments(input_ids, cu_seqlens, mask, history)
        # Dispatch dominates a small call, so skip torch.ops when nothing is tracing.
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

    def _op_arguments(
        self,
        input_ids: Tensor,
        cu_seqlens: Tensor | None,
        mask: Tensor | None,
        history: Tensor | None,
    ) -> tuple[Any, ...]:
        buffers = own_buffers(self)
        return (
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
            self.scheme == "qwen",
        )

    def _readable(self, name: str) -> Tensor:
        """A constant's values, even on the meta device."""
        constant: Tensor = own_buffers(self)[name]
        return torch.tensor(self._initial[name], device="cpu") if constant.is_meta else constant

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "NGramHasher":
        def keeping_values(constant: Tensor) -> Tensor:
            converted = fn(constant)
            if converted.dtype != constant.dtype:  # Module.type() casts integers too.
                return constant.to(converted.device)
            # to_empty() reaches a shared hasher once for each embedding.
            return converted if converted is constant or was_meta else converted.copy_(constant)

        was_meta = self.multipliers.is_meta
        with self._unguarded():
            super()._apply(keeping_values, recurse)  # type: ignore[no-untyped-call]
        if was_meta:
            self.reset_parameters()
        return self

    def _unguarded(self) -> AbstractContextManager[None]:
        buffers = own_buffers(self)
        return buffers.unguarded() if isinstance(buffers, GuardedBuffers) else nullcontext()

    def _settings(self) -> dict[str, object]:
        """The settings that a checkpoint must match, because loading cannot change them."""
        return {
            "scheme": self.scheme,
            "vocab_size": self.vocab_size,
            "has_token_map": self.token_map is not None,
            "orders": list(self.orders),
            "heads": self.heads,
            "layer_ids": list(self.layer_ids),
            "pad_id" if self.eos_id is None else "eos_id": self.pad_id,
        }

    def _summary(self) -> dict[str, object]:
        """What ranks compare to check that they have the same hash."""
        return self._settings() | {
            f"the checksum of {name}": zlib.crc32(self._readable(name).cpu().numpy().tobytes())
            for name in self._initial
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
        saved = self._saved_constants(state_dict, prefix)
        if was_rounded(saved):  # They are a rounded copy of the module's, so keep those.
            for name, value in saved.items():
                state_dict[prefix + name] = self._readable(name).to(value.device)
        reports = missing_keys, unexpected_keys, error_msgs
        with self._unguarded():
            super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, *reports)

    def _finish_loading(self, absent: list[str]) -> None:
        loaded = {name: buffer for name, buffer in self.named_buffers() if name not in absent}
        if not loaded:
            self.reset_parameters()
        elif absent:
            raise RuntimeError(
                f"the checkpoint's hash lacks {absent}, or was made with other settings "
                f"than the module's: {self.extra_repr()}"
            )
        else:
            initial = {name: torch.tensor(self._initial[name], device="cpu") for name in loaded}
            if conflicts := find_conflicts(loaded, "", initial, self._settings(), self._tables):
                raise RuntimeError("cannot load this n-gram hash:\n\t" + "\n\t".join(conflicts))
            if was_rounded(loaded):
                with self._unguarded():
                    for name, value in loaded.items():
                        self.register_buffer(name, initial[name].to(value.device))

    def _saved_constants(self, state_dict: dict[str, Any], prefix: str) -> dict[str, Any]:
        names = (name for name, _ in self.named_buffers() if prefix + name in state_dict)
        return {name: state_dict[prefix + name] for name in names}

    def _conflicts_with(self, state_dict: dict[str, Any], prefix: str) -> list[str]:
        own = {name: self._readable(name) for name, _ in self.named_buffers()}
        saved = self._saved_constants(state_dict, prefix)
        return find_conflicts(saved, prefix, own, self._settings(), self._tables)


def _check_scheme(scheme: str, has_token_map: bool, pad_id: int, eos_id: int | None) -> None:
    if scheme == "deepseek":
        if eos_id is not None:
            raise ValueError(
                "scheme 'deepseek' takes no eos_id: pass cu_seqlens to separate packed documents"
            )
    elif scheme != "qwen":
        raise ValueError(f"expected scheme to be 'deepseek' or 'qwen', but got {scheme!r}")
    elif eos_id is None:
        raise ValueError("scheme 'qwen' needs eos_id, the end-of-text id")
    elif has_token_map:
        raise ValueError("scheme 'qwen' hashes raw ids: pass vocab_size, and no token_map")
    elif pad_id not in (0, eos_id):
        raise ValueError(f"scheme 'qwen' pads with eos_id, {eos_id}, but pad_id is {pad_id}")
