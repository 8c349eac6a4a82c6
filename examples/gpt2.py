"""GPT-2, with hashed n-gram embeddings added to its input."""

import math

import torch
from torch import Tensor, nn

from config import Config
from hotops.ngram import NGramHasher
from layers import NAMESPACES, causal_softmax, cross_entropy

INIT_STD = 0.02
# Matrix products are much faster on a GPU when the vocabulary is a multiple of this.
VOCAB_MULTIPLE = 64


class HashedNGrams(nn.Module):
    """Each position's bigram and trigram, as rows of a table side by side."""

    def __init__(self, config: Config, token_map: Tensor) -> None:
        super().__init__()
        self.hasher = NGramHasher(
            token_map=token_map,
            orders=(2, 3),
            heads=config.ngram_heads,
            table_size=config.ngram_table_size,
        )
        primes = self.hasher.primes[0]
        self.table = nn.Embedding(int(primes.sum()), config.width // len(primes))

    def forward(self, ids: Tensor) -> Tensor:
        rows: Tensor = self.table(self.hasher(ids))
        return rows.flatten(2)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        self.fused = config.attention == "fused"
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.softmax = causal_softmax(config.ops, scale=(config.width // config.heads) ** -0.5)
        self.dropout = NAMESPACES[config.ops].Dropout(config.dropout)
        self.out = nn.Linear(config.width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, 2)
        )
        if self.fused:
            dropout = self.dropout.p if self.training else 0.0
            mixed = nn.functional.scaled_dot_product_attention(
                q, k, v, dropout_p=dropout, is_causal=True
            )
        else:
            mixed = self.dropout(self.softmax(q @ k.mT)) @ v
        output: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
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


class GPT2(nn.Module):
    """Its first weights depend on the seed and the sizes alone, whatever the ops and the device."""

    def __init__(self, config: Config, token_map: Tensor) -> None:
        super().__init__()
        ops = NAMESPACES[config.ops]
        self.context = config.context
        self.vocab_size = len(token_map)
        padded_vocab_size = math.ceil(self.vocab_size / VOCAB_MULTIPLE) * VOCAB_MULTIPLE
        self.tokens = nn.Embedding(padded_vocab_size, config.width)
        self.positions = nn.Embedding(config.context, config.width)
        self.ngrams = HashedNGrams(config, token_map)
        self.dropout = ops.Dropout(config.dropout)
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.layers)))
        self.norm = ops.LayerNorm(config.width)
        self.loss = cross_entropy(config.ops)
        self._initialize(torch.Generator().manual_seed(config.seed))

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        """The mean loss of predicting `targets`."""
        logits = nn.functional.linear(self._hidden(ids).flatten(0, 1), self.tokens.weight)
        loss: Tensor = self.loss(logits, targets.flatten())
        return loss

    @torch.no_grad()
    def generate(self, prompt: list[int], count: int, top_k: int = 40) -> list[int]:
        """The prompt and `count` more ids, each drawn from the `top_k` likeliest."""
        ids = torch.tensor(prompt, device=self.tokens.weight.device)
        for _ in range(count):
            hidden = self._hidden(ids[None, -self.context :])[0, -1]
            logits = self.tokens.weight[: self.vocab_size] @ hidden
            best = logits.topk(min(top_k, self.vocab_size))
            ids = torch.cat([ids, best.indices[best.values.softmax(0).multinomial(1)]])
        return ids.tolist()

    def _hidden(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]] + self.ngrams(ids)
        hidden: Tensor = self.norm(self.blocks(self.dropout(x)))
        return hidden

    @torch.no_grad()
    def _initialize(self, generator: torch.Generator) -> None:
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                module.weight.normal_(std=INIT_STD, generator=generator)
            if isinstance(module, nn.Linear):
                module.bias.zero_()
        # Keeps the residual stream's variance independent of the depth.
        for block in self.blocks:
            assert isinstance(block, Block)
            for projection in (block.attention.out, block.down):
                projection.weight /= math.sqrt(2 * len(self.blocks))
