"""The options in tokenizer_config.json that change a model's pipeline, such as `do_lower_case`.

transformers saves a tokenizer.json that agrees with them, so usually nothing changes. Where the two
disagree, the option wins, as in transformers: it is written into the pipeline, or refused.
"""

import re
from typing import Any

from hotops.tokenizer._post_processor import PostProcessor, SpecialSlot
from hotops.tokenizer._settings import components

_BERT_NORMALIZER_FIELDS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
    "clean_text": "clean_text",
}
_PREFIX_SPACE = {"type": "PrefixSpace"}
# The stage and the type of the step that an option controls, and the value that asks for the step.
_STEPS = {
    "do_lower_case": ("normalizer", "Lowercase", True),
    "keep_accents": ("normalizer", "StripAccents", False),
    "split_by_punct": ("pre_tokenizer", "Punctuation", True),
}


def apply_option(spec: dict[str, Any], name: str, value: Any) -> None:
    """Edits `spec`, a parsed tokenizer.json, so that it agrees with the option."""
    if value is None and name != "strip_accents":
        return
    if not _apply(spec, name, value):
        raise ValueError(
            f"{name}={value!r} disagrees with tokenizer.json. Load the tokenizer with transformers "
            "and pass it to from_huggingface, or use from_file to follow tokenizer.json alone"
        )


def _apply(spec: dict[str, Any], name: str, value: Any) -> bool:
    """Returns whether the pipeline agrees with the option afterwards."""
    if name in _BERT_NORMALIZER_FIELDS and (steps := _find(spec, "normalizer", "BertNormalizer")):
        steps[0][_BERT_NORMALIZER_FIELDS[name]] = value
        return True
    if name in _STEPS:
        stage, step_type, wants_step = _STEPS[name]
        return bool(_find(spec, stage, step_type)) == (bool(value) == wants_step)
    if name == "add_prefix_space":
        return _set_prefix_space(spec, bool(value))
    if name == "trim_offsets":
        for step in components(spec.get("post_processor")):
            if name in step:
                step[name] = value
        return True
    if name == "fix_mistral_regex":
        patterns = [str(step["pattern"]) for step in _find(spec, "pre_tokenizer", "Split")]
        return not value or all("{Lu}" in pattern for pattern in patterns)
    return _template_agrees(spec, name, value)


def _set_prefix_space(spec: dict[str, Any], wanted: bool) -> bool:
    if byte_level := _find(spec, "pre_tokenizer", "ByteLevel"):
        for step in byte_level + _find(spec, "post_processor", "RobertaProcessing"):
            step["add_prefix_space"] = wanted
        return True
    if spec["model"].get("byte_level"):  # Format 2.0.
        if spec.get("piece_normalizer") not in (None, _PREFIX_SPACE):
            return False
        spec["piece_normalizer"] = _PREFIX_SPACE if wanted else None
        return True
    # Files converted from SentencePiece add the space in a Metaspace, or in a normalizer.
    metaspace, prepend = (
        _find(spec, "pre_tokenizer", "Metaspace"),
        _find(spec, "normalizer", "Prepend"),
    )
    of_pieces = [x for x in _find(spec, "piece_normalizer", "Metaspace") if x["prepend"] != "never"]
    has_space = bool(prepend or of_pieces) or any(
        step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
        for step in metaspace
    )
    if wanted or not has_space:
        return wanted == has_space
    for step in metaspace + _find(spec, "decoder", "Metaspace"):
        step.pop("add_prefix_space", None)
        step["prepend_scheme"] = "never"
    for step in of_pieces:
        step["prepend"] = "never"
    for step in prepend:
        step["prepend"] = ""
    for step in _find(spec, "decoder", "Strip"):
        step["start"] = 0
    return True


def _template_agrees(spec: dict[str, Any], name: str, value: Any) -> bool:
    """For the options of translation and speech models, which choose the template's tokens."""
    layout = PostProcessor(spec.get("post_processor")).layout(is_pair=False, add_special=True)
    template = " ".join(slot.token if isinstance(slot, SpecialSlot) else "$A" for slot in layout)
    match name:
        case "src_lang" | "task":
            return str(value) in template
        case "language":
            # It is a code, or a name such as "french" that only transformers can look up.
            codes = re.findall(r"<\|([a-z]{2,3})\|>", template)
            return value in codes if len(str(value)) <= 3 else bool(codes)
        case "predict_timestamps":
            return not value or "<|notimestamps|>" not in template
        case "legacy_behaviour":
            return not value or template.startswith("$A")
    return False


def _find(spec: dict[str, Any], stage: str, step_type: str) -> list[dict[str, Any]]:
    return [step for step in components(spec.get(stage)) if step.get("type") == step_type]
