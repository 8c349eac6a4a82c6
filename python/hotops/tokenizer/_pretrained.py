"""Reads the settings beside a model's tokenizer.json, as transformers does."""

import copy
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

from hotops._native import _C
from hotops.tokenizer import _file, _hub
from hotops.tokenizer._call import CallDefaults
from hotops.tokenizer._pipeline_options import apply_option
from hotops.tokenizer._settings import Settings, components

Json: TypeAlias = dict[str, Any]

# In the order in which transformers gives ids to those that the vocabulary lacks.
_NAMED_TOKENS = (
    *("bos_token", "eos_token", "unk_token", "sep_token"),
    *("pad_token", "cls_token", "mask_token"),
)
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_MISTRAL_MODEL_TYPES = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")
_GENERIC_CLASSES = (
    *("TokenizersBackend", "PreTrainedTokenizer"),
    *("PythonBackend", "MistralCommonBackend"),
)


@dataclass(frozen=True)
class _TokenizerClass:
    """What a tokenizer class of transformers implies. The defaults are the generic class's."""

    padding_side: str = "right"
    pad_type_id: int = 0
    model_input_names: list[str] = field(default_factory=lambda: ["input_ids", "attention_mask"])
    model_max_length: int | None = None
    special_tokens: dict[str, str | None] = field(default_factory=dict)
    # The keys of tokenizer_config.json that change this class's pipeline.
    options: list[str] = field(default_factory=list)


_GENERIC = _TokenizerClass()


class PretrainedConfig:
    """tokenizer_config.json, and the files that add to it."""

    def __init__(self, source: str | os.PathLike[str], **hub_options: Any) -> None:
        def read(name: str) -> Json:
            path = _hub.find_file(source, name, **hub_options)
            return _file.load(path, _json_object) if path else {}

        self._source = source
        self._config = read(_hub.TOKENIZER_CONFIG)
        self._model_config = read("config.json")
        # transformers reads these two older files only if the newer key is absent.
        is_old = "added_tokens_decoder" not in self._config
        self._special_tokens_map = read("special_tokens_map.json") if is_old else {}
        self._added_tokens_file = read("added_tokens.json") if is_old else {}
        # Fetched last, so that an outage never leaves it in the cache without its settings.
        self.tokenizer_path = _hub.find_tokenizer(source, self._file_name(), **hub_options)

    def apply(self, engine: _C.Tokenizer, settings: Settings) -> tuple[Json, CallDefaults]:
        """The members of the engine's tokenizer.json to replace, and the defaults of a call."""
        try:
            original = json.loads(engine.settings())
            spec = copy.deepcopy(original)
            tokenizer_class = self._tokenizer_class(spec)
            config = self._merged(tokenizer_class, engine, settings)
            is_mistral = self._model_config.get("model_type") in _MISTRAL_MODEL_TYPES
            for name in tokenizer_class.options + ["fix_mistral_regex"] * is_mistral:
                if name in self._config:
                    apply_option(spec, name, self._config[name])
            self._add_tokens(spec, config, engine, rebuilds=tokenizer_class is not _GENERIC)
            defaults = CallDefaults.from_config(config, is_bpe=_is_bpe(original["model"]))
        except ValueError as error:
            raise ValueError(f"{self._source}: in the tokenizer's configuration, {error}") from None
        if not (self._config or self._model_config):
            defaults = replace(defaults, is_unlimited=False)
        if tokenizer_class is _GENERIC and self._template_chooses_inputs():
            defaults = replace(defaults, model_input_names=None)
        changes = {key: value for key, value in spec.items() if value != original.get(key)}
        return changes, replace(defaults, pad_type_id=tokenizer_class.pad_type_id)

    def _template_chooses_inputs(self) -> bool:
        """Whether the model has token types, or nothing says which inputs it takes."""
        if "model_input_names" in self._config:
            return False
        if self._model_config:
            return self._model_config.get("type_vocab_size") not in (None, 0, 1)
        return "tokenizer_class" not in self._config

    def _file_name(self) -> str:
        """A folder may hold versions of the file, for older and newer releases of transformers."""
        names = re.findall(
            r"tokenizer\.\d[\d.]*json", str(self._config.get("fast_tokenizer_files"))
        )
        return max(
            names, key=lambda name: [*map(int, re.findall(r"\d+", name))], default=_hub.TOKENIZER
        )

    def _tokenizer_class(self, spec: Json) -> _TokenizerClass:
        """The class that `transformers.AutoTokenizer` chooses."""
        table, model_type = _class_table(), self._model_config.get("model_type")
        declared = self._config.get("tokenizer_class") or self._model_config.get("tokenizer_class")
        declared = str(declared or "").removesuffix("Fast")
        usual = next(
            (name for name, types in table["model_types"].items() if model_type in types), ""
        )
        name = declared or usual
        if "auto_map" not in self._config:
            wrong = table["declaring_a_wrong_class"]
            steps = components(spec.get("pre_tokenizer")) + components(spec.get("decoder"))
            is_byte_level = spec["model"].get("byte_level") or any(
                step.get("type") == "ByteLevel" for step in steps
            )
            if any(fnmatch(str(self._source).lower(), each) for each in wrong["repositories"]):
                name = ""
            elif usual in _GENERIC_CLASSES or (usual and model_type in wrong["model_types"]):
                name = usual
            elif declared == "LlamaTokenizer" and is_byte_level:
                name = ""
        return _TokenizerClass(**table["classes"][name]) if name in table["classes"] else _GENERIC

    def _merged(
        self, tokenizer_class: _TokenizerClass, engine: _C.Tokenizer, settings: Settings
    ) -> Json:
        """All the settings in one dict. Each source below overrides those before it."""
        config: Json = {
            "padding_side": tokenizer_class.padding_side,
            "model_input_names": tokenizer_class.model_input_names,
            "model_max_length": self._config.get("max_len", tokenizer_class.model_max_length),
        }
        if padding := settings.padding:
            config["padding_side"] = padding.direction
            if engine.token_to_id(padding.pad_token) is not None:
                config["pad_token"] = padding.pad_token
        config |= tokenizer_class.special_tokens
        config |= self._config
        for key, value in self._special_tokens_map.items():
            if key == "extra_special_tokens" and isinstance(value, list):
                value = [*_listed(config, key), *value]
            elif key != "extra_special_tokens" and isinstance(value, dict):
                value = value | {"special": True}
            config[key] = value
        return config

    def _add_tokens(
        self, spec: Json, config: Json, engine: _C.Tokenizer, *, rebuilds: bool
    ) -> None:
        """Adds the tokens that only the configuration has, and takes its flags for the others."""
        named, extra = _special_tokens(config)
        of_file = {
            token["id"]: _entry("added_tokens", token) for token in spec.get("added_tokens") or []
        }
        listed = dict(self._listed_tokens({token["content"] for token in named + extra}))
        # The file overrides added_tokens.json, and added_tokens_decoder overrides the file.
        by_id = of_file | listed if "added_tokens_decoder" in config else listed | of_file

        # A model's own class builds the vocabulary anew. The generic one keeps the file's tokens.
        tokens = {} if rebuilds else {token["content"]: token for token in of_file.values()}
        named_contents = {token["content"] for token in named}
        for _, token in sorted(by_id.items()):
            content = token["content"]
            if content in named_contents or tokens.get(content, token).get("special"):
                token = token | {"special": True}
            tokens[content] = token
        for token in named + extra:
            is_special = token.get("special") or token["content"] in named_contents
            tokens.setdefault(token["content"], token | {"special": is_special})

        entries = [_with_all_flags(token) for content, token in tokens.items() if content]
        if entries != [_with_all_flags(token) for _, token in sorted(of_file.items())]:
            spec["added_tokens"] = list(_numbered(entries, engine.vocab(False)))

    def _listed_tokens(self, special: set[str]) -> Iterator[tuple[int, Json]]:
        """The tokens that the configuration gives an id."""
        decoder = self._config.get("added_tokens_decoder") or {}
        if not isinstance(decoder, dict) or not all(id.isdecimal() for id in decoder):
            raise ValueError(f"added_tokens_decoder: expected tokens by id, got {decoder!r:.80}")
        for id, token in decoder.items():
            yield int(id), _entry(f"added_tokens_decoder.{id}", token)
        for content, id in self._added_tokens_file.items():
            if not isinstance(id, int):
                raise ValueError(
                    f"added_tokens.json: expected an id for {content!r}, got {id!r:.80}"
                )
            yield id, {"content": content, "special": content in special}


def _is_bpe(model: Json) -> bool:
    """Older files name no type. Of the models, only BPE has a `dropout`."""
    return bool(model.get("type", "BPE" if "dropout" in model else None) == "BPE")


def _special_tokens(config: Json) -> tuple[list[Json], list[Json]]:
    """The tokens that have a name, such as `eos_token` or `image_token`, and those in a list."""
    named = {key: config.get(key) for key in _NAMED_TOKENS}
    for key, value in config.items():
        if key.endswith("_token") and isinstance(value, str | dict):
            named[key] = value
    for key in ("model_specific_special_tokens", "extra_special_tokens"):
        if isinstance(config.get(key), dict):
            named |= config[key]
    extra = _listed(config, "extra_special_tokens") or _listed(config, "additional_special_tokens")
    return (
        [_entry(key, token) for key, token in named.items() if token is not None],
        [_entry("extra_special_tokens", token) for token in extra],
    )


def _listed(config: Json, key: str) -> list[Any]:
    value = config.get(key) or []
    if not isinstance(value, list | dict):
        raise ValueError(f"{key}: expected a list of tokens, got {value!r:.80}")
    return value if isinstance(value, list) else []


def _entry(place: str, token: object) -> Json:
    """A token's content, and those of its flags that are given."""
    if isinstance(token, str):
        return {"content": token, "special": True}
    if isinstance(token, dict) and isinstance(token.get("content"), str):
        flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
        if all(isinstance(value, bool) for value in flags.values()):
            return {"content": token["content"], **flags}
    raise ValueError(f"{place}: expected a string or an added token, got {token!r:.80}")


def _with_all_flags(token: Json) -> Json:
    flags = dict.fromkeys(_TOKEN_FLAGS, False) | {"normalized": not token.get("special")}
    return {"content": token["content"]} | flags | token


def _numbered(tokens: list[Json], vocab: dict[str, int]) -> Iterator[Json]:
    """As in `tokenizers`, a token that the model lacks takes the next free id."""
    next_id = len(vocab)
    for token in tokens:
        yield {"id": vocab.get(token["content"], next_id)} | token
        next_id += token["content"] not in vocab


@cache
def _class_table() -> Json:
    """Written by scripts/generate_tokenizer_classes.py."""
    return _file.load(Path(__file__).with_name("transformers_classes.json"), _json_object)


def _json_object(content: bytes) -> Json:
    try:
        value = json.loads(content)
    except json.JSONDecodeError as error:
        raise ValueError(f"invalid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"expected a JSON object, got {value!r:.80}")
    return value
