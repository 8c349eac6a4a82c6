"""Decoder layers that normalise before attention and before the feed-forward block."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from hotops._patch._norms import add_and_normalize, feed, fork
from hotops._patch._recipe import ModuleClass, Recipe, positional_names, unknown_steps
from hotops.nn._fast_path import autocast_dtype


@dataclass(frozen=True)
class DecoderLayer(Recipe):
    """The names of a layer's children, in the order in which they run.

    `rare_arguments` are not for the attention. A call that gives one runs the original forward,
    which may then use `rare_names` too.
    """

    first_norm: str = "input_layernorm"
    attention: str = "self_attn"
    after_attention: str | None = None
    second_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"
    after_mlp: str | None = None
    attends_by_position: bool = False  # Hooks see how the attention is given its input.
    rare_arguments: tuple[str, ...] = ()
    rare_names: tuple[str, ...] = ()
    summary = "residual add fused with the norm"

    def skip_reason(self, module: nn.Module, original: ModuleClass) -> str | None:
        steps = {self.first_norm, self.attention, self.second_norm, self.mlp}
        optional = filter(None, (self.after_attention, self.after_mlp))
        return unknown_steps(original, steps.union(optional, self.rare_names))

    def forward(self, original: ModuleClass) -> Callable[..., Any]:
        names = positional_names(original)

        def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
            arguments = {"attention_mask": None, **dict(zip(names, args, strict=False)), **kwargs}
            for name in self.rare_arguments:
                if arguments.pop(name, None) is not None:
                    return original.forward(layer, *args, **kwargs)
            return self._run(layer, arguments.pop("hidden_states"), arguments)

        return forward

    def _run(self, layer: nn.Module, residual: Tensor, arguments: dict[str, Any]) -> Any:
        dtype = autocast_dtype(residual)
        norm, attention = getattr(layer, self.first_norm), getattr(layer, self.attention)
        x, residual = fork(norm, residual, dtype)
        x = feed(attention, lambda x: self._attend(attention, x, arguments), x, norm, residual)
        if self.after_attention is not None:
            x = getattr(layer, self.after_attention)(x)
        norm, mlp = getattr(layer, self.second_norm), getattr(layer, self.mlp)
        x, residual = add_and_normalize(norm, x, residual, dtype)
        x = feed(mlp, mlp, x, norm, residual)
        if self.after_mlp is not None:
            x = getattr(layer, self.after_mlp)(x)
        return residual + x

    def _attend(self, attention: nn.Module, x: Tensor, arguments: dict[str, Any]) -> Any:
        if self.attends_by_position:
            return attention(x, **arguments)[0]
        return attention(hidden_states=x, **arguments)[0]
