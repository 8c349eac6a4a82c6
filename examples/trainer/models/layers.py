"""The layers for each `--ops`, and the attention that both models build from them."""

from types import ModuleType

import torch
from torch import Tensor

from trainer.config import Config
from trainer.models import hotops_layers, torch_layers

LAYERS: dict[str, ModuleType] = {"hotops": hotops_layers, "torch": torch_layers}


class CausalAttention(torch.nn.Module):
    """From [batch, heads, seq, dim] to [batch, seq, width]. Allows grouped-query attention."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.fused = config.attention == "fused"
        self.softmax = LAYERS[config.ops].causal_softmax
        self.scale = (config.width // config.heads) ** -0.5
        self.dropout = LAYERS[config.ops].Dropout(config.dropout)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        group = q.shape[1] // k.shape[1]
        if self.fused:
            dropout = self.dropout.p if self.training else 0.0
            mixed = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=group > 1
            )
        else:
            if group > 1:
                k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
            mixed = self.dropout(self.softmax(q @ k.mT, self.scale)) @ v
        return mixed.transpose(1, 2).flatten(2)
