"""A model's memory of bigrams and trigrams: an Engram layer, or plain rows for its input."""

from torch import Tensor, nn

from hotops.ngram import Engram, NGramEmbedding, NGramHasher
from trainer.config import Config

ORDERS = (2, 3)


def build_engram(config: Config, token_map: Tensor) -> Engram:
    embedding = NGramEmbedding(build_hasher(config, token_map), row_width(config), sparse=True)
    return Engram(embedding, config.width)


class HashedNGrams(nn.Module):
    """Each position's n-grams, as rows of a table side by side."""

    def __init__(self, config: Config, token_map: Tensor) -> None:
        super().__init__()
        self.hasher = build_hasher(config, token_map)
        self.table = nn.Embedding(int(self.hasher.primes.sum()), row_width(config))

    def forward(self, ids: Tensor) -> Tensor:
        rows: Tensor = self.table(self.hasher(ids))
        return rows.flatten(2)


def build_hasher(config: Config, token_map: Tensor) -> NGramHasher:
    heads, table_size = config.ngram_heads, config.ngram_table_size
    return NGramHasher(token_map=token_map, orders=ORDERS, heads=heads, table_size=table_size)


def row_width(config: Config) -> int:
    return config.width // (len(ORDERS) * config.ngram_heads)
