"""GPT-2, with a memory of n-grams."""

import torch
from torch import Tensor, nn

from trainer.config import Config
from trainer.models.language_model import LanguageModel
from trainer.models.layers import LAYERS, CausalAttention
from trainer.models.ngram_memory import HashedNGrams, build_engram


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        layers = LAYERS[config.ops]
        self.heads = config.heads
        self.qkv = layers.Linear(config.width, 3 * config.width)
        self.attend = CausalAttention(config)
        self.out = layers.Linear(config.width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, 2)
        )
        output: Tensor = self.out(self.attend(q, k, v))
        return output


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        layers = LAYERS[config.ops]
        self.attention_norm = layers.AddLayerNorm(config.width)
        self.attention = Attention(config)
        self.mlp_norm = layers.AddLayerNorm(config.width)
        self.up = layers.Linear(config.width, 4 * config.width)
        self.gelu = layers.GELU(approximate="tanh")
        self.down = layers.Linear(4 * config.width, config.width)
        self.dropout = layers.Dropout(config.dropout)

    def forward(self, update: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        x, residual = self.attention_norm(update, residual)
        x, residual = self.mlp_norm(self.dropout(self.attention(x)), residual)
        return self.dropout(self.down(self.gelu(self.up(x)))), residual


class GPT2(LanguageModel):
    def __init__(self, config: Config, token_map: Tensor) -> None:
        super().__init__(config, len(token_map))
        layers = LAYERS[config.ops]
        self.positions = nn.Embedding(config.context, config.width)
        self.ngrams = HashedNGrams(config, token_map) if config.ngrams == "input" else None
        self.dropout = layers.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = layers.AddLayerNorm(config.width)
        self.engram = build_engram(config, token_map) if config.ngrams == "engram" else None
        self._initialize(config)

    def _embed(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        if self.ngrams is not None:
            x = x + self.ngrams(ids)
        return torch.zeros_like(x), self.dropout(x)
