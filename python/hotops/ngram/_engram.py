"""Engram: gates the rows of an n-gram table into the residual stream."""

from typing import Any

import torch
from torch import Tensor, nn

from hotops._arguments import checked_int
from hotops.ngram import _fake  # noqa: F401  (registers the fake kernels)
from hotops.ngram._cache import EngramCache, Past
from hotops.ngram._embedding import NGramEmbedding
from hotops.ngram._released import convert_released

_REFERENCE_CONV_EPS = 1e-5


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
            past = None if cache is None else cache._pasts.get(id(self))
            if past is not None and cu_seqlens is not None:
                raise ValueError("expected no cu_seqlens once the cache holds earlier positions")
        except Exception as error:
            self.embedding._fail_the_others(error)
            raise
        query = hidden if hidden.dim() == 4 else hidden.unsqueeze(2)
        mask = None if mask is None else mask.bool()
        if past is not None:
            return self._resume(query, input_ids, mask, past).view_as(hidden)

        gain, taps = self._folded()
        rows = self._rows(input_ids, cu_seqlens, mask)
        if cu_seqlens is not None:
            positions = torch.arange(input_ids.numel(), device=input_ids.device)
            documents = torch.searchsorted(cu_seqlens.contiguous(), positions, right=True)
            covered = (documents < len(cu_seqlens)).view_as(input_ids)  # The rest is padding.
            mask = covered if mask is None else mask & covered
        gates = self._gates(query, rows, mask, gain)
        value = self.value_proj(rows)
        if cu_seqlens is None:
            output = self._mix(gates, value, taps, None)
        else:
            output = self._mix(_one_row(gates), _one_row(value), taps, documents[None])
            if cache is not None:
                documents = documents.view_as(input_ids)
                last = documents == documents[:, -1:]
                mask = last if mask is None else mask & last
                gates = torch.where(last.unsqueeze(2), gates, 0)
        if cache is not None:
            # Copies, since a decoding loop may write its next token into the same tensor.
            cache._pasts[id(self)] = Past(input_ids, mask, gates).mapped(torch.clone)
        return output.view_as(hidden)

    def extra_repr(self) -> str:
        names = ("hidden_size", "branches", "conv_kernel", "norm_eps", "weight_offset")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _resume(self, query: Tensor, input_ids: Tensor, mask: Tensor | None, past: Past) -> Tensor:
        """Runs over the new positions and the few before them that their taps and n-grams reach."""
        if torch.is_grad_enabled():
            gain, taps = self._folded()
        else:
            gain, taps = past.folded = past.folded or self._folded()
        length = past.input_ids.shape[1]
        reach = max(self.conv_kernel, 1) * self.dilation - 1
        start = max(length - reach, 0)
        all_ids, all_mask = past.followed_by(input_ids, mask)
        rows = self._rows(
            all_ids[:, start:], None, None if all_mask is None else all_mask[:, start:]
        )
        new = slice(length - start, None)
        all_gates = torch.cat([past.gates, self._gates(query, rows[:, new], mask, gain)], 1)
        output = self._mix(all_gates[:, start:], self.value_proj(rows), taps, None)
        past.input_ids, past.mask, past.gates = all_ids, all_mask, all_gates
        return output[:, new]

    def _folded(self) -> tuple[Tensor, Tensor | None]:
        """The query's gain times the key's, and the taps times their norm's gain."""

        def gain(weight: Tensor) -> Tensor:
            weight = weight if weight.dtype == torch.float64 else weight.float()
            return weight + self.weight_offset if self.weight_offset else weight

        gate_gain = gain(self.query_norm) * gain(self.key_norm)
        if self.conv_weight is None or self.conv_norm is None:
            return gate_gain, None
        return gate_gain, self.conv_weight * gain(self.conv_norm).unsqueeze(2)

    def _rows(self, input_ids: Tensor, cu_seqlens: Tensor | None, mask: Tensor | None) -> Tensor:
        rows: Tensor = self.embedding(input_ids, cu_seqlens=cu_seqlens, mask=mask)
        # The table may have a dtype of its own. Under autocast, both products share one cast.
        device_type = rows.device.type
        if device_type != "meta" and torch.is_autocast_enabled(device_type):
            return rows.to(torch.get_autocast_dtype(device_type))
        return rows.to(self.value_proj.weight.dtype)

    def _gates(self, query: Tensor, rows: Tensor, mask: Tensor | None, gain: Tensor) -> Tensor:
        key = self.key_proj(rows).view(query.shape)
        is_fused = key.is_cuda and key.dtype != torch.float64
        if mask is not None and torch.is_grad_enabled() and not is_fused:
            # A NaN in the padding, times a zero gradient, would reach the weights. The kernel
            # sees to that itself.
            query = torch.where(mask[:, :, None, None], query, 0)
        eps = self.norm_eps or torch.finfo(gain.dtype).eps
        gates: Tensor = torch.ops.hotops._engram_gate.default(query, key, gain, eps)
        return gates if mask is None else torch.where(mask.unsqueeze(2), gates, 0)

    def _mix(
        self, gates: Tensor, value: Tensor, taps: Tensor | None, documents: Tensor | None
    ) -> Tensor:
        eps = self.norm_eps or _REFERENCE_CONV_EPS
        output: Tensor = torch.ops.hotops._engram_mix.default(
            gates, value, taps, documents, self.dilation, eps
        )
        return output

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
