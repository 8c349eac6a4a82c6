"""What defines a training run, and its presets."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Config:
    """A run resumes only under the Config that started it."""

    layers: int
    heads: int
    width: int
    context: int
    ngram_heads: int
    ngram_table_size: int
    batch_size: int
    steps: int
    learning_rate: float
    dropout: float = 0.1
    seed: int = 0
    ops: str = "hotops"
    attention: str = "softmax"
    model: str = "gpt2"
    ngrams: str = "engram"
    held_out: float = 0.0


SIZES = {
    "small": Config(
        layers=2,
        heads=4,
        width=96,
        context=64,
        ngram_heads=2,
        ngram_table_size=8_000,
        batch_size=4,
        steps=200,
        learning_rate=3e-3,
    ),
    "27m": Config(
        layers=4,
        heads=6,
        width=384,
        context=256,
        ngram_heads=4,
        ngram_table_size=100_000,
        batch_size=16,
        steps=600,
        learning_rate=1e-3,
    ),
    "124m": Config(
        layers=12,
        heads=12,
        width=768,
        context=1024,
        ngram_heads=8,
        ngram_table_size=20_000,
        batch_size=16,
        steps=1000,
        learning_rate=6e-4,
    ),
}
