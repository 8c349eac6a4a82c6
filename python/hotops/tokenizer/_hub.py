"""Finds a model's files, in a folder or in a repository on the Hugging Face Hub."""

import os
from pathlib import Path
from typing import Any

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"


def find_file(source: str | os.PathLike[str], name: str, **hub_options: Any) -> Path | None:
    """The file's path, or None if the source has no such file. A Hub that doesn't answer raises."""
    if Path(source).is_dir():
        path = Path(source, hub_options.get("subfolder") or "", name)
        # A broken link counts as present, so that reading it raises an error.
        return path if os.path.lexists(path) else None
    if Path(source).exists():
        raise NotADirectoryError(f"{source}: expected a folder or a Hub name; use from_file")
    if not isinstance(source, str) or source.startswith((".", "/", "~")) or source.count("/") > 1:
        raise FileNotFoundError(f"{source}: no such folder")
    return _download(source, name, **hub_options)


def find_tokenizer(
    source: str | os.PathLike[str], name: str = TOKENIZER, **hub_options: Any
) -> Path:
    path = find_file(source, name, **hub_options)
    if path is None:
        raise FileNotFoundError(
            f"{source} has no {name}. If transformers can load it, pass that tokenizer to "
            "hotops.Tokenizer.from_huggingface"
        )
    return path


def is_offline(hub_options: dict[str, Any]) -> bool:
    """Whether the user has asked for cached files only."""
    from huggingface_hub import constants

    return bool(hub_options.get("local_files_only") or constants.HF_HUB_OFFLINE)


def _download(repository: str, name: str, **options: Any) -> Path | None:
    try:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
    except ImportError as error:
        raise ImportError(
            f"{repository} is no folder, and a Hub name needs: pip install huggingface-hub"
        ) from error
    try:
        return Path(hf_hub_download(repository, name, **options))
    except LocalEntryNotFoundError as error:
        # A mirror of the Hub may answer 404 without the header that marks a missing file.
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
            return None
        # The Hub wasn't reached, and the file isn't cached. The cache may know that there is none.
        path = Path(options.get("subfolder") or "", name).as_posix()
        cache_dir, revision = options.get("cache_dir"), options.get("revision")
        if try_to_load_from_cache(repository, path, cache_dir, revision) is not None:
            return None
        # A downloaded snapshot doesn't record which files its repository lacks. So a user who works
        # offline is trusted to have them all, provided that the two main ones are there.
        if is_offline(options) and not name.startswith("tokenizer"):
            return None
        raise LocalEntryNotFoundError(
            f"{repository}: could not get {path} from the Hub or the cache. Try again, or pass "
            "local_files_only=True if you have downloaded the whole repository"
        ) from error
    except EntryNotFoundError:
        return None
