"""NGramEmbedding: token ids in, the rows of one layer's n-gram table out."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling

from hotops._arguments import checked_int
from hotops._lockstep import check_agreement
from hotops._private_api import (
    disable_dynamo,
    is_fsdp_managed,
    is_under_compile,
    own_parameters,
    submodules,
)
from hotops.ngram._checkpoints import TableSize, rows_needed
from hotops.ngram._distributed._peers import AVERAGING, Peers, is_inside_ddp
from hotops.ngram._distributed._sharded_lookup import check_on_host, fail_lookup, look_up_sharded
from hotops.ngram._guarded_buffers import unshared
from hotops.ngram._hasher import NGramHasher
from hotops.ngram._interception import unintercepted
from hotops.ngram._pinned import empty_on_host, is_on_host, keep_on_host, record_read
from hotops.ngram._prefetch import Prefetch, can_prefetch
from hotops.ngram._transformers.pretrained import FinishesLoading
from hotops.optim._row_shard import Shard

_Result = TypeVar("_Result")


class NGramEmbedding(FinishesLoading):
    """Hashes each position's n-grams and fetches their rows of a table, in one launch.

    Args:
        hasher: Gives the rows. Several embeddings may share one.
        head_dim: The length of a row.
        layer_id: Which of the hasher's `layer_ids` this table is for, if it has several.
        sparse: Whether the table's gradient is a sparse tensor of the rows used, for
            `SparseRowAdam`.
        pad_rows_to: Rounds the number of rows up to a multiple of this. Qwen uses 128.
        process_group: Shards a sparse table's rows over these ranks, all of which must then make
            every call. `weight` is this rank's block, and the state dict has a DTensor.
        pin_memory: Keeps the table in pinned host memory, wherever the module is moved. The GPU
            reads it over the bus; see `prefetch`.
        device, dtype: Where and as what the table is made. The hasher moves to `device` too.
    """

    _shard: Shard | None = None
    # Set by prepare_distributed: the ranks that train an unsharded table together, and the
    # backward hook that averages a host table's gradient over them.
    _peers: Peers | None = None
    _after_backward: Callable[..., Any] | None = None

    def __init__(
        self,
        hasher: NGramHasher,
        head_dim: int,
        *,
        layer_id: int | None = None,
        sparse: bool = False,
        pad_rows_to: int = 1,
        process_group: "dist.ProcessGroup | None" = None,
        pin_memory: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(hasher, NGramHasher):
            raise TypeError(f"expected hasher to be an NGramHasher, but got {hasher!r}")
        if process_group is not None:
            _check_sharding(
                process_group,
                **hasher._summary(),
                head_dim=head_dim,
                layer_id=layer_id,
                sparse=sparse,
                pad_rows_to=pad_rows_to,
                pin_memory=pin_memory,
                dtype=dtype or torch.get_default_dtype(),
            )
        if layer_id is None and len(hasher.layer_ids) == 1:
            layer_id = hasher.layer_ids[0]
        if layer_id is None or layer_id not in hasher.layer_ids:
            raise ValueError(
                f"expected layer_id to be one of the hasher's, {hasher.layer_ids}, "
                f"but got {layer_id}"
            )
        dtype = dtype or torch.get_default_dtype()
        if not dtype.is_floating_point:
            raise TypeError(f"expected a floating-point dtype, but got {dtype}")
        self.head_dim = checked_int("head_dim", head_dim, 1)
        self.pad_rows_to = checked_int("pad_rows_to", pad_rows_to, 1)
        self.embedding_dim = hasher.primes.shape[1] * self.head_dim
        self.layer_id = layer_id
        self.sparse = bool(sparse)
        self.pin_memory = bool(pin_memory)
        self._layer_index = hasher.layer_ids.index(layer_id)
        self._prefetch: Prefetch | None = None

        primes, offsets = hasher._readable("primes"), hasher._readable("offsets")
        rows = rows_needed(primes, offsets, self._layer_index, self.pad_rows_to)
        like = torch.empty(0, device=device, dtype=dtype)
        if process_group is not None:
            self._shard = Shard(process_group, rows)
        shape = (rows if self._shard is None else self._shard.rows, self.head_dim)
        on_host = self.pin_memory and not like.is_meta
        self.weight = torch.nn.Parameter(
            empty_on_host(shape, dtype) if on_host else like.new_empty(shape)
        )
        # A hasher keeps its values when a table starts on the meta device.
        self.hasher = hasher if device is None or like.is_meta else hasher.to(device)
        hasher._tables += (TableSize(self._layer_index, self.pad_rows_to, rows),)
        self.register_state_dict_post_hook(_copy_the_hash)  # type: ignore[no-untyped-call]
        if self._shard is not None:
            self._shard.mark(self.weight)
            self.register_state_dict_post_hook(_spread_the_table)  # type: ignore[no-untyped-call]
        self._pin()
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the table from the standard normal distribution, as torch.nn.Embedding does."""
        if self._shard is None:
            torch.nn.init.normal_(self.weight)
        else:
            self._shard.draw_normal(self.weight)

    def forward(
        self,
        input_ids: Tensor,
        *,
        cu_seqlens: Tensor | None = None,
        mask: Tensor | None = None,
        history: Tensor | None = None,
    ) -> Tensor:
        """Returns the rows side by side, [batch, seq, embedding_dim]. Called as the hasher is."""
        # A decoding step is mostly overhead, so this avoids Module.__getattr__.
        hasher: Any = submodules(self)["hasher"]
        arguments = hasher._op_arguments(input_ids, cu_seqlens, mask, history)
        if self._shard is not None:
            sharded = (self.weight, self._shard, self._layer_index, arguments)
            if is_compiling():
                return _outside_the_graph(look_up_sharded, *sharded)
            return look_up_sharded(*sharded)
        look_up = NGramEmbedding._look_up_on_host if self.pin_memory else NGramEmbedding._look_up
        if self._peers is not None and self._is_joint_call():
            look_up = NGramEmbedding._look_up_jointly
        # The compiler can neither return a sparse gradient nor follow a prefetch.
        if is_compiling() and (self.pin_memory or (self.sparse and self._needs_grad())):
            return _outside_the_graph(look_up, self, arguments)
        return look_up(self, arguments)

    def prefetch(
        self,
        input_ids: Tensor,
        *,
        cu_seqlens: Tensor | None = None,
        mask: Tensor | None = None,
        history: Tensor | None = None,
    ) -> None:
        """Starts a host table's lookup on a side stream, for the next call with these tensors.

        That call looks up afresh if they or the table have changed. A table that is already on
        the ids' device needs no prefetch, and gets none.
        """
        if not (self.pin_memory and input_ids.is_cuda):
            return
        arguments = self.hasher._op_arguments(input_ids, cu_seqlens, mask, history)
        if is_compiling():
            _outside_the_graph(NGramEmbedding._start_prefetch, self, arguments)
        else:
            self._start_prefetch(arguments)

    def extra_repr(self) -> str:
        rows = f"{len(self.weight)}" + (f" of {self._shard.table_rows}" if self._shard else "")
        return (
            f"{rows}, {self.head_dim}, layer_id={self.layer_id}, "
            f"sparse={self.sparse}, pin_memory={self.pin_memory}"
        )

    def _needs_grad(self) -> bool:
        return torch.is_grad_enabled() and self.weight.requires_grad

    def _is_joint_call(self) -> bool:
        """Whether all ranks make this call, and so can tell each other of a bad input.

        One rank may evaluate alone, and the exchange would break a dense table's compiled graph.
        """
        return self.training and self._needs_grad() and (self.sparse or not is_under_compile())

    def _look_up_jointly(self, arguments: Sequence[Any]) -> Tensor:
        def look_up() -> Tensor:
            if isinstance(arguments[0], Exception):  # From _fail_the_others.
                raise arguments[0]
            if self.sparse:  # Its backward pass waits for the GPU anyway.
                check_on_host(arguments)
            return self._look_up_on_host(arguments) if self.pin_memory else self._look_up(arguments)

        assert self._peers is not None
        return self._peers.all_or_none(look_up)

    def _fail_the_others(self, error: Exception) -> None:
        """Raises `error` on all ranks, if they are about to wait for this one in a lookup."""
        if self._shard is not None:
            fail_lookup(self.weight, self._shard, error)
        if self._peers is not None and self._is_joint_call():
            # Go through __call__, as the other ranks first run FSDP2's hook to gather the table.
            self(error)

    def _check_averaging(self) -> None:
        if is_inside_ddp(self.weight):
            raise RuntimeError(
                "DDP can't reduce a sparse table's gradient: call "
                "hotops.ngram.prepare_distributed(model) before wrapping the model, on the very "
                "module that DDP gets (after torch.compile)"
            )
        has_ranks = self._peers is not None or is_fsdp_managed(self)
        if has_ranks and not hasattr(self.weight, AVERAGING):
            raise RuntimeError(
                "nothing averages this sparse table's gradient, as its weight was replaced or "
                "given to FSDP2. Call hotops.ngram.prepare_distributed(model) after replacing it "
                "and before wrapping the model, and pass the result to each fully_shard as "
                "ignored_params"
            )

    def _look_up(self, arguments: Sequence[Any]) -> Tensor:
        if self.sparse and self._needs_grad():
            self._check_averaging()
        table = own_parameters(self).get("weight")
        rows: Tensor = torch.ops.hotops._ngram_embedding.default(
            self.weight if table is None else table, self._layer_index, self.sparse, *arguments
        )
        return rows

    @unintercepted
    def _start_prefetch(self, arguments: Sequence[Any]) -> None:
        self._prefetch = None
        self._pin()
        if can_prefetch(self.weight, arguments):
            self._prefetch = Prefetch(self._look_up_outside_checkpoint, self.weight, arguments)
            record_read(self.weight, arguments[0])

    @unintercepted
    def _look_up_on_host(self, arguments: Sequence[Any]) -> Tensor:
        table = self.weight
        if not table.is_meta:
            keep_on_host(table)
        if (prefetch := self._prefetch) is not None:
            self._prefetch = None
            if (rows := prefetch.result_for(table, arguments)) is not None:
                return rows
        rows = (
            self._look_up_outside_checkpoint(arguments)
            if self._needs_grad()
            else self._look_up(arguments)
        )
        record_read(table, arguments[0])
        return rows

    def _look_up_outside_checkpoint(self, arguments: Sequence[Any]) -> Tensor:
        """Hides its saved tensors from activation checkpointing, whose rerun has no prefetch."""
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            rows = self._look_up(arguments)
        if self._after_backward is not None and rows.grad_fn is not None:
            rows.grad_fn.register_hook(self._after_backward)
        return rows

    def _pin(self) -> None:
        """Makes `weight` a host table again after a copy, a cast or a loader has replaced it."""
        if self.pin_memory and not (table := self.weight).is_meta:
            keep_on_host(table)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "NGramEmbedding":
        def staying_on_host(tensor: Tensor) -> Tensor:
            target = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            if target.is_meta:
                return fn(tensor)
            if tensor is not self.weight:
                return tensor.to("cpu", target.dtype)
            if tensor.dtype == target.dtype and is_on_host(tensor):
                return tensor
            table = empty_on_host(tensor.shape, target.dtype)
            return table if tensor.is_meta else table.copy_(tensor)

        self._prefetch = None
        if recurse:
            for child in self.children():
                child._apply(fn)  # type: ignore[no-untyped-call]
        super()._apply(staying_on_host if self.pin_memory else fn, False)  # type: ignore[no-untyped-call]
        self._pin()
        if self._shard is not None:
            self._shard.mark(self.weight)
        return self

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_prefetch": None, "_peers": None, "_after_backward": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._pin()

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **options: Any
    ) -> None:
        conflicts = self.hasher._conflicts_with(state_dict, prefix + "hasher.")
        table = state_dict.get(prefix + "weight")
        has_hash = prefix + "hasher.primes" in state_dict
        if has_hash and table is not None and table.shape[1:] != (self.head_dim,):
            conflicts.append(
                f"{prefix}weight has shape {list(table.shape)} in the checkpoint, "
                f"but the module's head_dim is {self.head_dim}"
            )
        # Raise now: after an entry in error_msgs, torch would still load the table or the hash.
        if conflicts:
            raise RuntimeError("cannot load this n-gram table:\n\t" + "\n\t".join(conflicts))
        if self._shard is not None and table is not None:
            state_dict[prefix + "weight"] = self._shard.block_of(prefix + "weight", table)
        self._prefetch = None
        super()._load_from_state_dict(state_dict, prefix, *arguments, **options)
        self._pin()
        if self._shard is not None:
            self._shard.mark(self.weight)

    def _finish_loading(self, absent: list[str]) -> None:
        self._pin()
        if absent:
            self.reset_parameters()


# torch.compiler.disable would load the compiler at import, which takes a second.
@disable_dynamo
def _outside_the_graph(function: Callable[..., _Result], *arguments: object) -> _Result:
    return function(*arguments)


def _check_sharding(group: "dist.ProcessGroup", **settings: object) -> None:
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"expected process_group to be a ProcessGroup, but got {group!r}")
    check_agreement(group, **settings)
    if not settings["sparse"]:
        raise ValueError("a table with a process_group needs sparse=True. FSDP2 shards a dense one")
    if settings["pin_memory"]:
        raise ValueError("a table with a process_group can't have pin_memory=True")


def _spread_the_table(
    embedding: NGramEmbedding, state_dict: dict[str, Any], prefix: str, metadata: object
) -> None:
    if embedding._shard is not None:
        state_dict[prefix + "weight"] = embedding._shard.spread(state_dict[prefix + "weight"])


def _copy_the_hash(
    embedding: NGramEmbedding, state_dict: dict[str, Any], prefix: str, metadata: object
) -> None:
    """Gives each embedding its own copy of a shared hash, as safetensors refuses aliases."""
    if len(embedding.hasher._tables) == 1:
        return
    for name, buffer in embedding.hasher.named_buffers(prefix + "hasher"):
        if state_dict.get(name, buffer) is not buffer:  # keep_vars gives the buffer itself.
            state_dict[name] = unshared(state_dict[name])
