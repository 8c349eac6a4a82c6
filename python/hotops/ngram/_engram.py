"""Engram: gates the rows of an n-gram table into the residual stream."""

import uuid
from typing import Any

import torch
from torch import Tensor, nn

from hotops._arguments import checked_int
from hotops.ngram import _fake  # noqa: F401  (registers the fake kernels)
from hotops.ngram._cache import EngramCache, LayerState, Tokens
from hotops.ngram._embedding import NGramEmbedding
from hotops.ngram._layout import Contiguous, Layout
from hotops.ngram._released import convert_released

_REFERENCE_CONV_EPS = 1e-5


class Context:
    """What `attach` gives a layer in place of a mask and a cache. The layer advances `state`.

    It is not a dataclass, since wrappers such as FSDP look inside those and rebuild them.
    """

    def __init__(self, layout: Layout, cu_seqlens: Tensor | None, state: LayerState | None) -> None:
        self.layout = layout
        self.cu_seqlens = cu_seqlens
        self.state = state


class Engram(nn.Module):
    """The n-gram memory layer of DeepSeek's and Qwen's models. Add its output to the hidden state.

    Args:
        embedding: The table, with its hasher.
        hidden_size: The width of one residual branch.
        branches: How many residual branches there are. Each has its own key, and all share a value.
        conv_kernel: The causal convolution's taps, spaced by the highest order. 0 or None for no
            convolution.
        bias: Whether the key and the value have biases.
        norm_eps: The eps of all three norms. None gives DeepSeek's: torch's default for the query
            and the key, and 1e-5 for the convolution.
        weight_offset: Added to each norm's weight, which starts at one minus this.
        device, dtype: Of the layer's own parameters. The embedding stays as it is.

    `load_state_dict` also takes the names of DeepSeek's reference layer and of transformers' Qwen
    layer.
    """

    conv_norm: nn.Parameter | None
    conv_weight: nn.Parameter | None

    def __init__(
        self,
        embedding: NGramEmbedding,
        hidden_size: int,
        *,
        branches: int = 1,
        conv_kernel: int | None = 4,
        bias: bool = True,
        norm_eps: float | None = None,
        weight_offset: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(embedding, NGramEmbedding):
            raise TypeError(
                f"expected embedding to be an NGramEmbedding, but got {type(embedding).__name__}"
            )
        if norm_eps is not None and not norm_eps > 0:
            raise ValueError(f"expected norm_eps to be positive or None, but got {norm_eps}")
        self.hidden_size = checked_int("hidden_size", hidden_size, 1)
        self.branches = checked_int("branches", branches, 1)
        self.conv_kernel = checked_int("conv_kernel", conv_kernel or 0, 0)
        self.dilation = max(embedding.hasher.orders)
        self.norm_eps = norm_eps
        self.weight_offset = weight_offset
        # This layer's key in a cache, then the keys of the layers that it was copied from.
        self._cache_keys: tuple[str, ...] = (uuid.uuid4().hex,)

        def parameter(*taps: int) -> nn.Parameter:
            shape = (self.branches, self.hidden_size, *taps)
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        width = embedding.embedding_dim
        self.embedding = embedding
        self.key_proj = nn.Linear(width, self.branches * self.hidden_size, bias, device, dtype)
        self.value_proj = nn.Linear(width, self.hidden_size, bias, device, dtype)
        self.query_norm = parameter()
        self.key_norm = parameter()
        convolves = self.conv_kernel > 0
        self.register_parameter("conv_norm", parameter() if convolves else None)
        self.register_parameter("conv_weight", parameter(self.conv_kernel) if convolves else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Sets the gains to one and the convolution to zero. Submodules reset themselves."""
        for weight in (self.query_norm, self.key_norm, self.conv_norm):
            if weight is not None:
                nn.init.constant_(weight, 1 - self.weight_offset)
        if self.conv_weight is not None:
            nn.init.zeros_(self.conv_weight)

    def forward(
        self,
        hidden: Tensor,
        input_ids: Tensor,
        *,
        cu_seqlens: Tensor | None = None,
        mask: Tensor | None = None,
        cache: EngramCache | None = None,
        _context: Context | None = None,
    ) -> Tensor:
        """Returns what to add to `hidden`, in its shape and the projections' dtype.

        Args:
            hidden: [batch, seq, branches, hidden_size]. With one branch, that dim is optional.
            input_ids: Raw ids, [batch, seq].
            cu_seqlens: Where each packed document starts in the flattened batch, and where the
                last one ends. With a cache, only the first call may have it; each row then
                continues its last document.
            mask: [batch, seq]. Where it is zero, the id and the hidden state affect nothing.
            cache: Holds the earlier positions, and takes in these.
        """
        try:
            self._check_inputs(hidden, input_ids, mask, cache)
            context = _context
            if context is None:
                tokens, context = self._own_context(input_ids, cu_seqlens, mask, cache)
        except Exception as error:
            self.embedding._fail_the_others(error)
            raise
        query = hidden if hidden.dim() == 4 else hidden.unsqueeze(2)
        output, state = self._run(query, context)
        if _context is not None:
            _context.state = state
        elif cache is not None:
            if cu_seqlens is not None:
                tokens, state = _last_documents(tokens, state, cu_seqlens)
            if context.state is None:
                # A decoding loop may write its next token into the tensor that it gave us.
                tokens = tokens.mapped(torch.clone)
            cache._write(self._cache_keys, tokens, state)
        return output.view_as(hidden)

    def extra_repr(self) -> str:
        names = ("hidden_size", "branches", "conv_kernel", "norm_eps", "weight_offset")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._cache_keys = (uuid.uuid4().hex, *state.get("_cache_keys", ()))

    def _own_context(
        self,
        input_ids: Tensor,
        cu_seqlens: Tensor | None,
        mask: Tensor | None,
        cache: EngramCache | None,
    ) -> tuple[Tokens, Context]:
        """All positions, cached and new, and how to run over them."""
        tokens = Tokens(input_ids, None if mask is None else mask.bool())
        past, state = 0, None
        if cache is not None and (entry := cache._read(self._cache_keys, input_ids)) is not None:
            if cu_seqlens is not None:
                raise ValueError("expected no cu_seqlens once the cache holds earlier positions")
            cached, state = entry
            past, tokens = cached.length, cached.followed_by(tokens)
        taps = max(self.conv_kernel, 1)
        layout = Contiguous(tokens.input_ids, tokens.mask, past, self.dilation, taps)
        return tokens, Context(layout, cu_seqlens, state)

    def _run(self, query: Tensor, context: Context) -> tuple[Tensor, LayerState]:
        """The output for the new positions, and the state with them added."""
        layout, cu_seqlens, state = context.layout, context.cu_seqlens, context.state
        needs_grad = torch.is_grad_enabled()
        folded = (None if needs_grad or state is None else state.folded) or self._folded()
        gain, taps = folded
        rows = self._rows(layout, cu_seqlens)
        mask, documents = layout.new_mask, None
        if cu_seqlens is not None:
            documents = _documents(cu_seqlens, layout.input_ids)
            # What follows the last document is padding.
            covered = layout.to_new_positions(documents < len(cu_seqlens))
            mask = covered if mask is None else mask & covered
        gates = self._gates(query, layout.to_new_positions(rows), mask, gain)
        if state is not None:
            gates = torch.cat([state.gates, gates], 1)
        value = self.value_proj(rows)
        output = self._mix(layout.to_slots(gates), value, taps, documents, layout.dilation)
        return layout.to_new_positions(output), LayerState(gates, None if needs_grad else folded)

    def _folded(self) -> tuple[Tensor, Tensor | None]:
        """The query's gain times the key's, and the taps times their norm's gain."""

        def gain(weight: Tensor) -> Tensor:
            weight = weight if weight.dtype == torch.float64 else weight.float()
            return weight + self.weight_offset if self.weight_offset else weight

        gate_gain = gain(self.query_norm) * gain(self.key_norm)
        if self.conv_weight is None or self.conv_norm is None:
            return gate_gain, None
        return gate_gain, self.conv_weight * gain(self.conv_norm).unsqueeze(2)

    def _rows(self, layout: Layout, cu_seqlens: Tensor | None) -> Tensor:
        rows: Tensor = self.embedding(
            layout.input_ids, cu_seqlens=cu_seqlens, mask=layout.mask, history=layout.history
        )
        rows = layout.as_sequences(rows)
        # The table may have a dtype of its own. Under autocast, both matmuls share one cast.
        device_type = rows.device.type
        if device_type != "meta" and torch.is_autocast_enabled(device_type):
            return rows.to(torch.get_autocast_dtype(device_type))
        return rows.to(self.value_proj.weight.dtype)

    def _gates(self, query: Tensor, rows: Tensor, mask: Tensor | None, gain: Tensor) -> Tensor:
        key = self.key_proj(rows).view(query.shape)
        is_fused = key.is_cuda and key.dtype != torch.float64
        if mask is not None and torch.is_grad_enabled() and not is_fused:
            # A NaN in the padding, times a zero gradient, would reach the weights. The fused
            # kernel avoids that by skipping positions whose gradient is zero.
            query = torch.where(mask[:, :, None, None], query, 0)
        eps = self.norm_eps or torch.finfo(gain.dtype).eps
        gates: Tensor = torch.ops.hotops._engram_gate.default(query, key, gain, eps)
        return gates if mask is None else torch.where(mask.unsqueeze(2), gates, 0)

    def _mix(
        self,
        gates: Tensor,
        value: Tensor,
        taps: Tensor | None,
        documents: Tensor | None,
        dilation: int,
    ) -> Tensor:
        """Gates the value and adds its convolution: [sequences, width, branches, hidden_size]."""
        shape = (*gates.shape, self.hidden_size)
        if documents is not None:  # A document may run on from one row into the next.
            gates, value, documents = _one_row(gates), _one_row(value), _one_row(documents)
        eps = self.norm_eps or _REFERENCE_CONV_EPS
        output: Tensor = torch.ops.hotops._engram_mix.default(
            gates, value, taps, documents, dilation, eps
        )
        return output if documents is None else output.view(shape)

    def _check_inputs(
        self, hidden: Tensor, input_ids: Tensor, mask: Tensor | None, cache: EngramCache | None
    ) -> None:
        if input_ids.dim() != 2:
            raise ValueError(
                f"expected input_ids of shape [batch, seq], but got {list(input_ids.shape)}"
            )
        branches = () if hidden.dim() == 3 and self.branches == 1 else (self.branches,)
        expected = (*input_ids.shape, *branches, self.hidden_size)
        if hidden.shape != expected:
            raise ValueError(
                f"expected hidden of shape {list(expected)}, but got {list(hidden.shape)}"
            )
        if not hidden.is_floating_point():
            raise TypeError(f"expected hidden to be floating point, but got {hidden.dtype}")
        if mask is not None and mask.shape != input_ids.shape:
            raise ValueError(
                f"expected mask to have the shape of input_ids, {list(input_ids.shape)}, "
                f"but got {list(mask.shape)}"
            )
        if cache is not None and not isinstance(cache, EngramCache):
            raise TypeError(f"expected cache to be an EngramCache, but got {type(cache).__name__}")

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
        assign = local_metadata.get("assign_to_params_buffers", False)
        convert_released(self, state_dict, prefix, assign=assign)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def _one_row(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, 1).unsqueeze(0)


def _documents(cu_seqlens: Tensor, input_ids: Tensor) -> Tensor:
    """Each position's document, counted from 1. After the last one, len(cu_seqlens)."""
    positions = torch.arange(input_ids.numel(), device=input_ids.device)
    return torch.searchsorted(cu_seqlens.contiguous(), positions, right=True).view_as(input_ids)


def _last_documents(
    tokens: Tokens, state: LayerState, cu_seqlens: Tensor
) -> tuple[Tokens, LayerState]:
    """Masks all but each row's last document, which the next piece continues."""
    documents = _documents(cu_seqlens, tokens.input_ids)
    kept = tokens.mask_or_ones() & (documents == documents[:, -1:]) & (documents < len(cu_seqlens))
    state = state.mapped(lambda gates: torch.where(kept.unsqueeze(2), gates, 0))
    return Tokens(tokens.input_ids, kept), state
