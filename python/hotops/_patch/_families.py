"""Every class that `patch` knows, by name: transformers need not be installed."""

from hotops._patch._activations import ACTIVATIONS, GELU, GELU_APPROXIMATIONS
from hotops._patch._attention import RotaryAttention
from hotops._patch._causal_lm import CausalLM
from hotops._patch._decoder import Decoder
from hotops._patch._drop_ins import DropIn
from hotops._patch._layer import DecoderLayer
from hotops._patch._linears import Conv1D
from hotops._patch._mlp import GatedMLP
from hotops._patch._norms import LayerNorm, RMSNorm
from hotops._patch._recipe import Recipe

_LLAMA: dict[str, Recipe] = {
    "RMSNorm": RMSNorm(),
    "Attention": RotaryAttention(),
    "MLP": GatedMLP(),
    "DecoderLayer": DecoderLayer(),
    "Model": Decoder(),
    "ForCausalLM": CausalLM(),
}
_GEMMA = _LLAMA | {
    "RMSNorm": RMSNorm(eps="eps", weight_offset=1.0, promotes=False),
    "DecoderLayer": DecoderLayer(
        after_attention="post_attention_layernorm",
        second_norm="pre_feedforward_layernorm",
        after_mlp="post_feedforward_layernorm",
    ),
    "ForCausalLM": CausalLM(softcaps=True),
}
# Gemma3Model is the one with images.
_GEMMA3 = {ending.replace("Model", "TextModel"): recipe for ending, recipe in _GEMMA.items()}
_PHI3 = _LLAMA | {
    "MLP": GatedMLP(gate="gate_up_proj", up=None, activation="activation_fn"),
    "DecoderLayer": DecoderLayer(
        after_attention="resid_attn_dropout", after_mlp="resid_mlp_dropout"
    ),
}
_GPT2: dict[str, Recipe] = {
    "Block": DecoderLayer(
        first_norm="ln_1",
        attention="attn",
        second_norm="ln_2",
        attends_by_position=True,
        rare_arguments=("encoder_hidden_states", "encoder_attention_mask"),
        rare_names=("crossattention", "ln_cross_attn", "hasattr", "ValueError"),
    ),
    "Model": Decoder(),
    "LMHeadModel": CausalLM(),
}

# The folder in transformers.models, the start of the class names, and a recipe for each ending.
_FAMILIES = [
    ("gemma2", "Gemma2", _GEMMA),
    ("gemma3", "Gemma3", _GEMMA3),
    ("gpt2", "GPT2", _GPT2),
    ("llama", "Llama", _LLAMA),
    ("mistral", "Mistral", _LLAMA),
    ("phi3", "Phi3", _PHI3),
    ("qwen2", "Qwen2", _LLAMA),
    ("qwen3", "Qwen3", _LLAMA),
]

RECIPES: dict[str, Recipe] = {
    "torch.nn.modules.activation.GELU": DropIn(),
    "torch.nn.modules.activation.Softmax": DropIn(),
    "torch.nn.modules.dropout.Dropout": DropIn(),
    "torch.nn.modules.loss.CrossEntropyLoss": DropIn(),
    "torch.nn.modules.normalization.LayerNorm": LayerNorm(),
    "torch.nn.modules.normalization.RMSNorm": DropIn(),
    "transformers.pytorch_utils.Conv1D": Conv1D(),
    **{
        name: GELU(GELU_APPROXIMATIONS[function])
        for name, function in ACTIVATIONS.items()
        if function in GELU_APPROXIMATIONS
    },
    **{
        f"transformers.models.{folder}.modeling_{folder}.{start}{ending}": recipe
        for folder, start, recipes in _FAMILIES
        for ending, recipe in recipes.items()
    },
}
