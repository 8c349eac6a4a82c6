"""Tokenizes a corpus into a folder of token shards, on one rank or several."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from hotops._arguments import checked_int
from hotops._lockstep import Group, Lockstep
from hotops.data._corpus import Corpus, FileState, batches
from hotops.data._encoder import Encoder
from hotops.data._folder import (
    MANIFEST,
    MARKER,
    TOKENIZER,
    Note,
    has_shards,
    tidy_finished_run,
    unfinished_run,
)
from hotops.data._ranks import Progress, balanced_owners, resumed_owners
from hotops.data._records import FORMATS, ReadOptions, Source, format_of
from hotops.data._resume import FinishedRun, documents_after
from hotops.data._shards import (
    Shard,
    ShardWriter,
    StoredDocuments,
    finish_folder,
    full_shards,
    narrowest_dtype,
    undo_numbering,
)
from hotops.tokenizer._inputs import thread_count

_MAY_DIFFER_BETWEEN_RANKS = ("tokenizer", "threads", "quiet")


@dataclass(frozen=True)
class Options:
    """Those of `python -m hotops tokenize`. None means that the option was not given."""

    files: list[Path]
    tokenizer: str
    out: Path
    format: str | None
    field: str | None
    documents: str | None
    encoding: str | None
    end_token: str | None
    add_special_tokens: bool
    split_special_tokens: bool
    shard_tokens: int
    max_document_bytes: int
    resume: bool
    threads: int | None
    quiet: bool


def tokenize(options: Options, group: Group) -> dict[str, Any] | None:
    """Returns the manifest on rank 0."""
    ranks = Lockstep(group)
    # The outer block keeps the folder locked until all ranks have stopped writing.
    with ExitStack() as resources, ranks.failing_together():
        job = _Job(options, ranks, resources)
        if ranks.from_leader(options.resume and (options.out / MANIFEST).exists()):
            return job.check_finished()
        return job.write()


class _Job:
    def __init__(self, options: Options, ranks: Lockstep, resources: ExitStack) -> None:
        checked_int("--shard-tokens", options.shard_tokens, 1, 2**62)
        self._options = options
        self._ranks = ranks
        self._resources = resources
        self._sources = _sources(options)
        self._sizes = [path.stat().st_size for path in options.files]
        self._encoder = Encoder(
            options.tokenizer,
            end_token=options.end_token,
            add_special_tokens=options.add_special_tokens,
            split_special_tokens=options.split_special_tokens,
            threads=thread_count(options.threads, "--threads"),
        )
        self._dtype = narrowest_dtype(self._encoder.vocab_size - 1)
        shared = {k: v for k, v in vars(options).items() if k not in _MAY_DIFFER_BETWEEN_RANKS}
        ranks.agree(**shared, file_sizes=self._sizes, tokenizer_sha256=self._encoder.sha256)
        bar = tqdm(
            desc="Tokenizing",
            total=sum(self._sizes) if all(path.is_file() for path in options.files) else None,
            unit="B",
            unit_scale=True,
            leave=False,
            disable=options.quiet or not ranks.leads,
        )
        self._progress = Progress(ranks, resources.enter_context(bar))

    def check_finished(self) -> dict[str, Any] | None:
        run = FinishedRun(self._options.out, self._facts(), len(self._sources))
        for index, owner in enumerate(balanced_owners(self._sizes, self._ranks.size)):
            if owner == self._ranks.rank:
                run.check(index, self._sources[index], self._encoder, self._progress.advance)
        self._progress.barrier()
        if not self._ranks.leads:
            return None
        tidy_finished_run(self._options.out)
        return run.manifest

    def write(self) -> dict[str, Any] | None:
        out, ranks = self._options.out, self._ranks
        with _explaining_a_full_disk(out):
            self._open_folder()
            own = self._write_own_shards()
            self._progress.barrier()
            results = ranks.exchange(own)
            if not ranks.leads:
                return None
            states = [state for theirs, _ in results for state in theirs]
            facts = {
                **self._facts(),
                "sources": [
                    {"path": str(source.path), "documents": state["documents"]}
                    for source, state in zip(self._sources, states, strict=True)
                ],
                "source_sha256": [state["sha256"] for state in states],
            }
            shards = [shard for _, theirs in results for shard in theirs]
            manifest = finish_folder(out, self._dtype, shards, facts)
            self._resources.close()  # So that no rank returns before the folder is tidy.
            return manifest

    def _open_folder(self) -> None:
        options, ranks = self._options, self._ranks
        if ranks.leads:
            run = unfinished_run(
                options.out, self._settings(), resume=options.resume, is_only_writer=ranks.size == 1
            )
            self._resources.enter_context(run)
            undo_numbering(options.out)
        ranks.wait()
        if not (options.out / MARKER).exists():
            raise FileNotFoundError(
                f"{options.out}: expected --out to be a folder that all ranks share"
            )

    def _write_own_shards(self) -> tuple[list[FileState], list[Shard]]:
        out, ranks, shard_tokens = self._options.out, self._ranks, self._options.shard_tokens
        owners_note, states_note = Note(out, "owners"), Note(out, f"rank{ranks.rank}")
        paths = list(map(str, self._options.files))
        if stopped := owners_note.read():
            owners = resumed_owners(paths, stopped)
        else:
            owners = balanced_owners(self._sizes, ranks.size)
        own = [x for x, owner in zip(self._sources, owners, strict=True) if owner == ranks.rank]
        corpus = Corpus(own, self._progress.advance)

        kept = full_shards(out, ranks.rank, shard_tokens)
        # Version 0.1 noted plain counts, which prove nothing about the files.
        states: Any = [state for state in states_note.read() or () if isinstance(state, dict)]
        documents = documents_after(StoredDocuments(out, kept), corpus, states, self._encoder)
        # No rank changes the folder before all have accepted their shards.
        self._progress.barrier()
        if ranks.leads:
            owners_note.write(list(zip(paths, owners, strict=True)))
            self._encoder.tokenizer.save(out / TOKENIZER)
        ranks.wait()

        writer = ShardWriter(out, self._dtype, shard_tokens, ranks.rank, kept)
        with _explaining_a_bad_record(out), writer:
            # Write the note before the shard, or an old note could seem to describe a new shard.
            for batch in batches(documents):
                ids, offsets = self._encoder.encode(batch)
                if not writer.has_room_for(len(ids)):
                    states_note.write(corpus.states())
                writer.add(ids, offsets)
            states_note.write(corpus.states())
        return corpus.states(), writer.shards

    def _settings(self) -> dict[str, object]:
        """What must not change on resuming. The files are checked by their content instead."""
        return {
            "the number of ranks": self._ranks.size,
            "the tokenizer's SHA-256": self._encoder.sha256,
            "--shard-tokens": self._options.shard_tokens,
            "--end-token": self._options.end_token,
            "--add-special-tokens": self._encoder.add_special_tokens,
            "--split-special-tokens": self._encoder.split_special_tokens,
        }

    def _facts(self) -> dict[str, object]:
        """The manifest's entries that are known before the run."""
        reading = self._sources[0].options
        return {
            "vocab_size": self._encoder.vocab_size,
            "end_token_id": self._encoder.end_id,
            "add_special_tokens": self._encoder.add_special_tokens,
            "split_special_tokens": self._encoder.split_special_tokens,
            "tokenizer_sha256": self._encoder.sha256,
            "options": {
                "format": self._options.format,
                "field": reading.field,
                "documents": reading.documents,
                "encoding": reading.encoding,
                "shard_tokens": self._options.shard_tokens,
            },
        }


def _sources(options: Options) -> list[Source]:
    """Finds missing files, unknown formats and options that no file uses, before the long part."""
    for path in options.files:
        if not path.exists():
            raise FileNotFoundError(f"{path}: there is no such file")
        if path.is_dir():
            raise IsADirectoryError(f"{path}: expected a file, but this is a folder")
    formats = [options.format or format_of(path) for path in options.files]
    given = {
        name: value
        for name in ("field", "documents", "encoding")
        if (value := getattr(options, name)) is not None
    }
    for name in given:
        users = [key for key, format in FORMATS.items() if name in format.options]
        if set(users).isdisjoint(formats):
            raise ValueError(
                f"--{name} applies to the format {' or '.join(users)}, but {options.files[0]} is "
                f"read as {formats[0]}. Leave the option out, or name the right --format"
            )
    max_bytes = checked_int("--max-document-bytes", options.max_document_bytes, 1, 2**62)
    reading = ReadOptions(**given, max_bytes=max_bytes)
    return [Source(*pair, reading) for pair in zip(options.files, formats, strict=True)]


@contextmanager
def _explaining_a_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OSError(
            f"{folder}: the disk is full ({error.strerror}). The finished shards are kept: "
            "make room, and run the same command with --resume"
        ) from None


@contextmanager
def _explaining_a_bad_record(folder: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if not has_shards(folder):
            raise
        raise ValueError(
            f"{error}\nThe finished shards are kept: mend this, and run the command with --resume"
        ) from None
