"""Keeps an adapter's Engram layers from being dropped when the adapter is loaded.

PEFT and transformers skip the weights that have no place in the model, with at most a warning.
So the adapter's `modules_to_save` holds a notice that describes its layers. PEFT reads each entry
as a regular expression. The notice is an invalid one, which Python quotes in its error, so loading
stops even where hotops is not installed. For a model with the same layers, `adapters.py` replaces
the text with an `AcceptedNotice`.
"""

import functools
from typing import Any

from torch import nn

ENGRAM_NAME = "engram"
_START, _END = "(?P<", ">)"
_REQUEST = "this adapter includes Engram layers, so first call hotops.ngram.attach on the model"
# These say how the table is stored, or are loaded with the weights.
_FREE_SETTINGS = ("sparse", "pin_memory", "primes", "offsets")


class AcceptedNotice(str):
    """Is saved as its text, but reads as the layers' name when PEFT formats it into a pattern."""

    def __format__(self, specification: str) -> str:
        return ENGRAM_NAME


def includes_layers(config: Any) -> bool:
    return ENGRAM_NAME in (getattr(config, "modules_to_save", None) or ())


def with_layers(entries: list[str] | None, record: dict[str, Any]) -> list[str]:
    """`entries`, with the layers' name and their notice once each."""
    others = [entry for entry in entries or () if entry != ENGRAM_NAME and not _is_notice(entry)]
    return [*others, ENGRAM_NAME, AcceptedNotice(_notice(record))]


def check_layers_fit(config: Any, model: nn.Module, record: dict[str, Any] | None) -> None:
    """Refuses an adapter whose layers differ from the model's. `record` is None if it has none."""
    for notice in filter(_is_notice, getattr(config, "modules_to_save", None) or ()):
        if record is None or notice != _notice(record):
            found = "no Engram layers" if record is None else _describe(record)
            request = notice.removeprefix(_START).removesuffix(_END)
            raise ValueError(f"{request}. This model has {found}")
    # Adapters that the first release saved have no notice.
    names = (name for name, _ in model.named_modules())
    if includes_layers(config) and not any(name.endswith(ENGRAM_NAME) for name in names):
        raise ValueError(f"{_REQUEST}, with the arguments that it had in training")


@functools.cache
def guard_load_adapter() -> None:
    """Makes transformers' `load_adapter` raise if it skips weights of Engram layers.

    Older versions, such as 5.17, skip all of `modules_to_save`. The oldest return no report.
    """
    from transformers.integrations.peft import PeftAdapterMixin

    original = PeftAdapterMixin.load_adapter

    @functools.wraps(original)
    def load_adapter(model: Any, *args: Any, **kwargs: Any) -> Any:
        known = set(getattr(model, "peft_config", ()))
        report = original(model, *args, **kwargs)
        if report is None:
            added = (config for name, config in model.peft_config.items() if name not in known)
            has_skipped = any(includes_layers(config) for config in added)
        else:
            has_skipped = any(f".{ENGRAM_NAME}." in key for key in report.unexpected_keys)
        if has_skipped:
            raise ValueError(
                "transformers' load_adapter skipped weights of this adapter's Engram layers. Load "
                "the model again, call hotops.ngram.attach with the arguments that it had in "
                "training, and load the adapter with peft.PeftModel.from_pretrained"
            )
        return report

    PeftAdapterMixin.load_adapter = load_adapter  # type: ignore[method-assign, assignment]


def _notice(record: dict[str, Any]) -> str:
    return f"{_START}{_REQUEST}, with {_describe(record)}{_END}"


def _is_notice(entry: str) -> bool:
    return entry.startswith(_START + _REQUEST)


def _describe(record: dict[str, Any]) -> str:
    settings = {**record["hasher"], **record["layer"], "has_token_map": record["has_token_map"]}
    names = sorted(name for name in settings if name not in _FREE_SETTINGS)
    return ", ".join(f"{name}={settings[name]}" for name in names)
