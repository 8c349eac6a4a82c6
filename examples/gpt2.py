"""GPT-2, with a memory of n-grams."""

from torch import Tensor, nn

from config import Config
from language_model import LanguageModel
from layers import NAMESPACES, CausalAttention, cross_entropy
from ngram_memory import HashedNGrams, build_engram


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.attend = CausalAttention(config)
        self.out = nn.Linear(config.width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, 2)
        )
        output: Tensor = self.out(self.attend(q, k, v))
        return output


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        ops = NAMESPACES[config.ops]
        self.attention_norm = ops.LayerNorm(config.width)
        self.attention = Attention(config)
        self.mlp_norm = ops.LayerNorm(config.width)
        self.up = nn.Linear(config.width, 4 * config.width)
        self.gelu = ops.GELU(approximate="tanh")
        self.down = nn.Linear(4 * config.width, config.width)
        self.dropout = ops.Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        output: Tensor = x + self.dropout(self.down(self.gelu(self.up(self.mlp_norm(x)))))
        return output


class GPT2(LanguageModel):
    def __init__(self, config: Config, token_map: Tensor) -> None:
        super().__init__(config, len(token_map))
        ops = NAMESPACES[config.ops]
        self.positions = nn.Embedding(config.context, config.width)
        self.ngrams = HashedNGrams(config, token_map) if config.ngrams == "input" else None
        self.dropout = ops.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = ops.LayerNorm(config.width)
        self.loss = cross_entropy(config.ops)
        self.engram = build_engram(config, token_map) if config.ngrams == "engram" else None
        self._initialize(config, self.blocks)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        logits = nn.functional.linear(self._hidden(ids).flatten(0, 1), self.tokens.weight)
        loss: Tensor = self.loss(logits, targets.flatten())
        return loss

    def _hidden(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        if self.ngrams is not None:
            x = x + self.ngrams(ids)
        x = self.blocks[0](self.dropout(x))
        if self.engram is not None:
            x = x + self.engram(x, ids)
        for block in list(self.blocks)[1:]:
            x = block(x)
        hidden: Tensor = self.norm(x)
        return hidden
