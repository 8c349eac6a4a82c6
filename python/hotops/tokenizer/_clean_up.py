"""transformers' `clean_up_tokenization_spaces`: no space before punctuation or a contraction."""

import re

# They are replaced in this order, and one replacement can complete a later pattern.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_OPEN_END = re.compile(r" [ n']*[vr]?\Z")


def clean_up(text: str) -> str:
    for spaced in _SPACED:
        text = text.replace(spaced, spaced.strip())
    return text


def split_open_end(text: str) -> tuple[str, str]:
    """The part whose clean-up no later text can change, and the rest."""
    match = _OPEN_END.search(text, len(text[:-1].rstrip(" n'")))
    return (text[: match.start()], match[0]) if match else (text, "")
