"""The training steps that bench_step.py times. docs/benchmarks.md describes them."""

import dataclasses

import torch

from training import batches, models
from training.models import Model

RAGGED = 2048, 1400, 1100, 900, 700, 560, 400, 260
TINY_LENGTH_DIVISOR = 64


@dataclasses.dataclass(frozen=True)
class Workload:
    model: Model
    lengths: tuple[int, ...] = (2048,) * 4
    collate: batches.Collate = batches.full
    # A turn should last about half a second.
    steps_per_turn: int = 4
    # How many contenders' weights fit in 80 GB, beside one's activations.
    contenders_at_once: int = 10
    # Dropout and a router's close choices move the loss by more than rounding does.
    noisy: bool = False

    def batch(self, device: str) -> batches.Batch:
        """The same random tokens on every call."""
        shape = len(self.lengths), max(self.lengths)
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(self.model.config["vocab_size"], shape, generator=generator)
        return batches.to_device(self.collate(ids, self.lengths), device)

    def with_one_layer(self) -> "Workload":
        return dataclasses.replace(self, model=self.model.configured(num_hidden_layers=1))

    def tiny(self) -> "Workload":
        lengths = tuple(length // TINY_LENGTH_DIVISOR for length in self.lengths)
        return dataclasses.replace(self, model=self.model.tiny(), lengths=lengths, steps_per_turn=1)


WORKLOADS = {
    "dense": Workload(models.LLAMA_1B),
    "padded": Workload(models.LLAMA_1B, RAGGED, batches.padded),
    "packed": Workload(models.LLAMA_1B, (*RAGGED, 824), batches.packed),
    "completions": Workload(models.LLAMA_1B, collate=batches.completions),
    "sliding": Workload(models.GEMMA3_1B),
    "lora": Workload(models.LLAMA_1B.but(lora=True)),
    "lora-8b": Workload(
        models.LLAMA_8B.but(lora=True, checkpointing=True), steps_per_turn=1, contenders_at_once=3
    ),
    "small": Workload(models.QWEN3_06B, (512, 512), steps_per_turn=6),
    "float32": Workload(models.QWEN3_06B.but(dtype=torch.float32)),
    "dense-8b": Workload(
        models.LLAMA_8B.configured(num_hidden_layers=8), steps_per_turn=2, contenders_at_once=5
    ),
    "moe": Workload(models.QWEN3_MOE, contenders_at_once=4, noisy=True),
    "gpt2": Workload(models.GPT2, (1024,) * 16, noisy=True),
}

# Other architectures, with Llama 1B's sizes.
FAMILIES = {
    family: Workload(models.LLAMA_1B.but(family=family).configured(pad_token_id=None, **config))
    for family, config in {
        "glm4": {},
        # By default Granite doesn't scale its scores, and then rounding decides where it attends.
        "granite": {"attention_multiplier": 0.125},
        "olmo2": {},
        "smollm3": {},
    }.items()
}
