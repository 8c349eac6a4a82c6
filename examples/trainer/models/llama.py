"""Llama, with a memory of n-grams."""

import torch
from torch import Tensor, nn

from trainer.config import Config
from trainer.models.language_model import LanguageModel
from trainer.models.layers import LAYERS, CausalAttention
from trainer.models.ngram_memory import HashedNGrams, build_engram

HEADS_PER_KEY = 2
EPS = 1e-5


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        layers = LAYERS[config.ops]
        self.head_width = config.width // config.heads
        key_width = config.width // HEADS_PER_KEY
        self.widths = [config.width, key_width, key_width]
        self.qkv = layers.Linear(config.width, sum(self.widths), bias=False)
        self.rotary = layers.RotaryEmbedding(self.head_width)
        self.attend = CausalAttention(config)
        self.out = layers.Linear(config.width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            part.unflatten(2, (-1, self.head_width)).transpose(1, 2)
            for part in self.qkv(x).split(self.widths, 2)
        )
        output: Tensor = self.out(self.attend(*self.rotary(q, k), v))
        return output


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        layers = LAYERS[config.ops]
        inner_width = 8 * config.width // 3  # As many weights as GPT-2's two matrices have.
        self.attention_norm = layers.AddRMSNorm(config.width, EPS)
        self.attention = Attention(config)
        self.mlp_norm = layers.AddRMSNorm(config.width, EPS)
        self.gate_and_up = layers.Linear(config.width, 2 * inner_width, bias=False)
        self.swiglu = layers.SwiGLU()
        self.down = layers.Linear(inner_width, config.width, bias=False)

    def forward(self, update: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        x, residual = self.attention_norm(update, residual)
        x, residual = self.mlp_norm(self.attention(x), residual)
        return self.down(self.swiglu(self.gate_and_up(x))), residual


class Llama(LanguageModel):
    def __init__(self, config: Config, token_map: Tensor) -> None:
        super().__init__(config, len(token_map))
        self.ngrams = HashedNGrams(config, token_map) if config.ngrams == "input" else None
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = LAYERS[config.ops].AddRMSNorm(config.width, EPS)
        self.engram = build_engram(config, token_map) if config.ngrams == "engram" else None
        self._initialize(config)

    def _embed(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        x = self.tokens(ids)
        return torch.zeros_like(x) if self.ngrams is None else self.ngrams(ids), x
