"""The transformers models that bench_step.py and loss_curves.py train."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}


@dataclasses.dataclass(frozen=True)
class Model:
    """How to build a model with random weights."""

    family: str
    config: Mapping[str, Any]
    dtype: torch.dtype = torch.bfloat16
    lora: bool = False
    checkpointing: bool = False

    def build(self, device: str, seed: int = 0) -> nn.Module:
        """The same weights on every call."""
        # Slow to import, and the scripts' main processes don't need it.
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.for_model(self.family, use_cache=False, **self.config)
        torch.manual_seed(seed)
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(config, dtype=self.dtype)
            if self.checkpointing:
                model.gradient_checkpointing_enable({"use_reentrant": False})
            if self.lora:
                from peft import LoraConfig, get_peft_model

                model = get_peft_model(model, LoraConfig(**LORA))
        return model.train()

    def but(self, **changes: Any) -> "Model":
        return dataclasses.replace(self, **changes)

    def configured(self, **config: Any) -> "Model":
        return self.but(config={**self.config, **config})

    def tiny(self) -> "Model":
        """The same architecture, small enough for a dry run."""
        sizes = {name: size for name, size in _TINY_SIZES.items() if name in self.config}
        return self.configured(**sizes)


_TINY_SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 32,
    "num_experts": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "sliding_window": 8,
    "vocab_size": 512,
}


def gpt2(*, layers: int, width: int) -> Model:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": width // 64}
    return Model("gpt2", {**sizes, "vocab_size": 50257}, torch.float32)


def llama(*, layers: int, width: int) -> Model:
    """Llama 3.2 1B's proportions, for a width that is a multiple of 256."""
    return _decoder("llama", (width, 4 * width, layers), (width // 64, width // 256, 64), 128256)


def _decoder(
    family: str,
    sizes: tuple[int, int, int],
    heads: tuple[int, int, int],
    vocab_size: int,
    *,
    tied: bool = True,
    **others: Any,
) -> Model:
    config = {
        **dict(zip(("hidden_size", "intermediate_size", "num_hidden_layers"), sizes, strict=True)),
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        "vocab_size": vocab_size,
        "tie_word_embeddings": tied,
    }
    return Model(family, config | others)


GPT2 = gpt2(layers=12, width=768)
LLAMA_1B = llama(layers=16, width=2048)
LLAMA_8B = _decoder("llama", (4096, 14336, 32), (32, 8, 128), 128256, tied=False)
QWEN3_06B = _decoder("qwen3", (1024, 3072, 28), (16, 8, 128), 151936)
GEMMA3_1B = _decoder("gemma3_text", (1152, 6912, 26), (4, 1, 256), 262144, sliding_window=512)
QWEN3_MOE = _decoder("qwen3_moe", (2048, 6144, 4), (32, 4, 128), 151936, tied=False).configured(
    num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768
)
