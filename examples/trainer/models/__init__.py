"""The models for `--model`. Each is built from a Config and the n-gram hasher's token map."""

from trainer.models.gpt2 import GPT2
from trainer.models.llama import Llama

MODELS = {"gpt2": GPT2, "llama": Llama}
