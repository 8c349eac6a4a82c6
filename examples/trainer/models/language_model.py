"""What GPT-2 and Llama share: embeddings, residual stream, loss, initialisation and sampling."""

import math

import torch
from torch import Tensor, nn

from hotops.ngram import Engram, NGramEmbedding
from trainer.config import Config
from trainer.models.layers import LAYERS
from trainer.models.ngram_memory import HashedNGrams

INIT_STD = 0.02
# Matmuls are much faster on a GPU when the vocabulary is a multiple of this.
VOCAB_MULTIPLE = 64


class LanguageModel(nn.Module):
    """Calling it with ids and their targets gives the mean loss. `tokens` is also its output layer.

    The initial weights depend only on the seed and the sizes, not on the ops or the device.
    `engram` follows the first block. It is built last, so that the other weights don't change.

    A block takes and returns (update, residual) without adding them, because the next norm fuses
    that addition.
    """

    ngrams: HashedNGrams | None
    blocks: nn.ModuleList
    norm: nn.Module
    engram: Engram | None

    def __init__(self, config: Config, vocab_size: int) -> None:
        super().__init__()
        self.context = config.context
        self.vocab_size = vocab_size
        padded_vocab_size = math.ceil(vocab_size / VOCAB_MULTIPLE) * VOCAB_MULTIPLE
        self.tokens = nn.Embedding(padded_vocab_size, config.width)
        self.loss = LAYERS[config.ops].linear_cross_entropy

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        loss: Tensor = self.loss(self._hidden(ids), self.tokens.weight, targets)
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

    def _embed(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The first block's update and residual."""
        raise NotImplementedError

    def _hidden(self, ids: Tensor) -> Tensor:
        """The output layer's input."""
        first, *others = self.blocks
        update, residual = first(*self._embed(ids))
        if self.engram is not None:
            residual = residual + update
            update = self.engram(residual, ids)
        for block in others:
            update, residual = block(update, residual)
        hidden: Tensor = self.norm(update, residual)[0]
        return hidden

    @torch.no_grad()
    def _initialize(self, config: Config) -> None:
        generator = torch.Generator().manual_seed(config.seed)
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding | NGramEmbedding):
                module.weight.normal_(std=INIT_STD, generator=generator)
            if isinstance(module, nn.Linear) and module.bias is not None:
                module.bias.zero_()
        # Keeps the residual stream's variance independent of the depth.
        for block in self.blocks:
            for name in ("attention.out.weight", "down.weight"):
                block.get_parameter(name).div_(math.sqrt(2 * config.layers))
