"""Writes python/hotops/tokenizer/transformers_classes.json by probing the installed transformers.

A model's folder leaves out what its tokenizer class implies, such as Llama's padding on the left.
The table lets `hotops.Tokenizer.from_pretrained` know these defaults without transformers. Run this
script to learn the classes and model types of a new release.
"""

import inspect
import json
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import tokenization_auto

TABLE = Path(__file__).parents[1] / "python/hotops/tokenizer/transformers_classes.json"
# Arguments that can't be probed with True and False, and that choose the template's tokens.
LANGUAGE_OPTIONS = {"src_lang": ["src_lang"], "language": ["language", "task"]}
# transformers ignores the first two when a folder has a tokenizer.json. The last chooses between
# two ways to rebuild Llama's pipeline, and hotops runs the file's pipeline instead.
LEFT_TO_THE_FILE = {"add_bos_token", "add_eos_token", "legacy"}


def arguments(cls: type) -> dict[str, Any]:
    """The constructor's named arguments and their defaults, inherited ones included."""
    return {
        name: parameter.default
        for base in reversed(cls.__mro__)
        for name, parameter in inspect.signature(vars(base).get("__init__", id)).parameters.items()
        if parameter.default is not parameter.empty
    }


def build(cls: type, **options: Any) -> Any:
    if issubclass(cls, transformers.MarkupLMTokenizer):
        options["tags_dict"] = {}
    if issubclass(cls, transformers.PegasusTokenizer):
        options["vocab"] = [("<pad>", 0.0), ("<unk>", 0.0)]
    return cls(**options)


def pipeline_options(cls: type) -> list[str]:
    """The constructor's arguments that change the pipeline which the class builds."""
    options = []
    for name, default in arguments(cls).items():
        options += LANGUAGE_OPTIONS.get(name, [])
        if isinstance(default, bool) or name in ("add_prefix_space", "strip_accents"):
            on, off = (build(cls, **{name: value}).backend_tokenizer for value in (True, False))
            if on.to_str() != off.to_str():
                options.append(name)
    return sorted(set(options) - LEFT_TO_THE_FILE)


def describe(cls: type) -> dict[str, Any]:
    """The fields of `_TokenizerClass` in which the class differs from the generic one."""
    tokenizer = build(cls)
    fields = {
        "padding_side": tokenizer.padding_side,
        "pad_type_id": tokenizer.pad_token_type_id,
        "model_input_names": tokenizer.model_input_names,
        "model_max_length": arguments(cls).get("model_max_length"),
        "special_tokens": {
            name: tokenizer.special_tokens_map.get(name)
            for name in transformers.TokenizersBackend.SPECIAL_TOKENS_ATTRIBUTES
            if name in arguments(cls)
        },
        "options": pipeline_options(cls),
    }
    generic = ("right", ["input_ids", "attention_mask"])
    return {name: value for name, value in fields.items() if value and value not in generic}


def main() -> None:
    model_types = {
        key: name for key, name in tokenization_auto.TOKENIZER_MAPPING_NAMES.items() if name
    }
    names = {name for name in dir(transformers) if name.endswith("Tokenizer")}
    names.update(model_types.values())
    names.discard("RoFormerTokenizer")  # Its pre-tokenizer is Python code, which no file can hold.
    classes = {}
    for name in sorted(names):
        cls = tokenization_auto.tokenizer_class_from_name(name)
        # A class without a constructor of its own, here or in a base, runs the file as it is.
        if (
            inspect.isclass(cls)
            and issubclass(cls, transformers.TokenizersBackend)
            and cls.__init__ is not transformers.TokenizersBackend.__init__
        ):
            classes[name.removesuffix("Fast")] = describe(cls)
    by_class: dict[str, list[str]] = {}
    for model_type, name in sorted(model_types.items()):
        by_class.setdefault(name.removesuffix("Fast"), []).append(model_type)
    sections: dict[str, dict[str, Any]] = {
        "classes": classes,
        "model_types": dict(sorted(by_class.items())),
        "declaring_a_wrong_class": {
            "model_types": sorted(tokenization_auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS),
            "repositories": tokenization_auto.MODEL_IDS_TO_TOKENIZERS_BACKEND,
        },
        "source": {"transformers": transformers.__version__, "script": Path(__file__).name},
    }
    # One line for each entry keeps the file short and its changes readable.
    blocks = (
        f'"{title}": {{\n'
        + ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in entries.items())
        + "\n}"
        for title, entries in sections.items()
    )
    TABLE.write_text("{" + ",\n".join(blocks) + "}\n")


if __name__ == "__main__":
    main()
