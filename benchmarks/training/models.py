"""The transformers models that bench_step.py and loss_curves.py train."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn


@dataclasses.dataclass(frozen=True)
class Setup:
    """A model with random weights, and the shape of its batches."""

    family: str
    config: Mapping[str, Any]
    batch_size: int
    length: int
    dtype: torch.dtype = torch.float32

    def build(self, device: str, **overrides: Any) -> nn.Module:
        """The same weights on every call."""
        # Slow to import, and bench_step.py's main process doesn't need it.
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.for_model(self.family, use_cache=False, **self.config, **overrides)
        torch.manual_seed(0)
        with torch.device(device):
            return AutoModelForCausalLM.from_config(config, dtype=self.dtype).train()


def gpt2(*, layers: int, width: int, **config: Any) -> dict[str, Any]:
    return {"n_layer": layers, "n_embd": width, "n_head": width // 64, **config}


def llama(*, layers: int, width: int, **config: Any) -> dict[str, Any]:
    """Llama 3.2 1B's proportions, for a width that is a multiple of 256."""
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": width // 64,
        "num_key_value_heads": width // 256,
        "tie_word_embeddings": True,
        **config,
    }
