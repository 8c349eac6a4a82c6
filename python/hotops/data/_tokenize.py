"""Tokenizes a corpus into a folder of token shards, on one rank or several."""

import errno
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

from tqdm import tqdm

from hotops._arguments import checked_int
from hotops._lockstep import Group, Lockstep
from hotops.data._corpus import Corpus, FileState
from hotops.data._encoder import Encoder
from hotops.data._export import check_exports, export
from hotops.data._folder import (
    EXPORTS,
    MANIFEST,
    MARKER,
    TOKENIZER,
    Note,
    delete_exports,
    delete_shards,
    finished_run,
    has_shards,
    unfinished_run,
)
from hotops.data._formats import find_sources, warn
from hotops.data._merge import merge_shards, undo_merge
from hotops.data._ranks import Progress, balanced_owners, resumed_owners
from hotops.data._resume import FinishedRun, batches_after
from hotops.data._shards import Shard, ShardWriter, StoredDocuments, full_shards, write_manifest
from hotops.data._source import ReadOptions, Source
from hotops.tokenizer._inputs import chosen_gpu, thread_count

_MAY_DIFFER_BETWEEN_RANKS = ("tokenizer", "threads", "device", "quiet")
_USUAL = ReadOptions()


@dataclass(frozen=True)
class Options:
    """Those of `python -m hotops tokenize`. None means that the option was not given."""

    files: list[Path]
    tokenizer: str
    out: Path
    reading: dict[str, Any]  # the keyword arguments of `read_documents`
    end_token: str | None
    add_special_tokens: bool
    split_special_tokens: bool
    shard_tokens: int
    export: list[str]
    resume: bool
    threads: int | None
    device: str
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
        self._sources = find_sources(
            options.files,
            out=options.out,
            warn=warn if ranks.leads else lambda _: None,
            **options.reading,
        )
        self._reading = self._sources[0].options
        self._paths = [str(source.path) for source in self._sources]
        self._sizes = [source.path.stat().st_size for source in self._sources]
        self._threads = thread_count(options.threads, "--threads")
        self._encoder = Encoder(
            options.tokenizer,
            end_token=options.end_token,
            add_special_tokens=options.add_special_tokens,
            split_special_tokens=options.split_special_tokens,
            threads=self._threads,
            gpu=chosen_gpu(options.device, "--device"),
            skip_bad_records=self._reading.skip_bad_records,
        )
        check_exports(options.export, self._encoder.vocab_size)
        shared = options.reading | vars(options) | {"files": self._paths}
        shared = {k: v for k, v in shared.items() if k not in _MAY_DIFFER_BETWEEN_RANKS}
        ranks.agree(**shared, file_sizes=self._sizes, tokenizer_sha256=self._encoder.sha256)
        bar = tqdm(
            desc="Tokenizing",
            total=sum(self._sizes) if all(x.path.is_file() for x in self._sources) else None,
            unit="B",
            unit_scale=True,
            leave=False,
            disable=options.quiet or not ranks.leads,
        )
        self._progress = Progress(ranks, resources.enter_context(bar))

    def check_finished(self) -> dict[str, Any] | None:
        out, ranks = self._options.out, self._ranks
        run = FinishedRun(out, self._facts(), len(self._sources))
        for index, owner in enumerate(balanced_owners(self._sizes, ranks.size)):
            if owner == ranks.rank:
                source = self._sources[index]
                run.check(index, source, self._corpus([source], None), self._progress.advance)
        self._progress.barrier()
        if ranks.leads:
            files = [out / file for name in self._options.export for file in EXPORTS[name]]
            will_write = not all(file.exists() for file in files)
            with _explaining_a_full_disk(out), finished_run(out, will_write=will_write):
                self._export(run.stored)
        self._progress.barrier()
        return run.manifest if ranks.leads else None

    def write(self) -> dict[str, Any] | None:
        out, ranks, shard_tokens = self._options.out, self._ranks, self._options.shard_tokens
        with _explaining_a_full_disk(out):
            self._open_folder()
            own = self._write_own_shards()
            self._progress.barrier()
            each_ranks_states, each_ranks_shards = zip(*ranks.exchange(own), strict=True)
            states = [state for theirs in each_ranks_states for state in theirs]
            facts = self._facts() | self._source_facts(states)
            new_writer = partial(ShardWriter, out, self._encoder.dtype, shard_tokens)
            shards = merge_shards(
                out, each_ranks_shards, shard_tokens, new_writer, ranks, self._progress
            )
            if ranks.leads:
                self._export(StoredDocuments(out, shards))
            self._progress.barrier()
            if not ranks.leads:
                return None
            manifest = write_manifest(out, self._encoder.dtype, shards, facts)
            self._resources.close()  # So that no rank returns before the folder is tidy.
            return manifest

    def _corpus(self, sources: list[Source], spill_folder: Path | None) -> Corpus:
        encode, advance = self._encoder.encode, self._progress.advance
        return Corpus(sources, self._threads, encode, advance, spill_folder)

    def _export(self, stored: StoredDocuments) -> None:
        report = partial(self._progress.advance, 0)
        for name in self._options.export:
            export(self._options.out, name, stored, self._encoder.vocab_size, report)

    def _open_folder(self) -> None:
        options, ranks = self._options, self._ranks
        if ranks.leads:
            run = unfinished_run(
                options.out, self._settings(), resume=options.resume, is_only_writer=ranks.size == 1
            )
            self._resources.enter_context(run)
            undo_merge(options.out)
        ranks.wait()
        if not (options.out / MARKER).exists():
            raise FileNotFoundError(
                f"{options.out}: expected --out to be a folder that all ranks share"
            )

    def _write_own_shards(self) -> tuple[list[FileState], list[Shard]]:
        out, ranks, shard_tokens = self._options.out, self._ranks, self._options.shard_tokens
        owners_note, states_note = Note(out, "owners"), Note(out, f"rank{ranks.rank}")
        if stopped := owners_note.read():
            owners = resumed_owners(self._paths, stopped)
        else:
            owners = balanced_owners(self._sizes, ranks.size)
        own = [x for x, owner in zip(self._sources, owners, strict=True) if owner == ranks.rank]
        corpus = self._corpus(own, out)

        kept = full_shards(out, ranks.rank, shard_tokens)
        stored = StoredDocuments(out, kept)
        # Earlier versions noted plain counts or another checksum. Their files are encoded again.
        states = [x for x in states_note.read() or () if isinstance(x, dict) and "xxh128" in x]
        start = corpus.skip_unchanged(cast(list[FileState], states), len(stored))
        with closing(corpus.batches()) as all_batches:
            batches = batches_after(stored, start, all_batches)
            # No rank changes the folder before all have accepted their shards.
            self._progress.barrier()
            if ranks.leads:
                delete_exports(out)
                owners_note.write(list(zip(self._paths, owners, strict=True)))
                self._encoder.tokenizer.save(out / TOKENIZER)
            # Shards after a short or missing one are written again, maybe from other documents.
            delete_shards(out, ranks.rank, first=len(kept))
            ranks.wait()

            # The note comes before the shard, or an old note could seem to describe a new shard.
            def note() -> Callable[[], None]:
                return partial(states_note.write, corpus.states())

            writer = ShardWriter(
                out, self._encoder.dtype, shard_tokens, len(kept), ranks.rank, note
            )
            with _explaining_a_bad_record(out), writer:
                for batch in batches:
                    writer.add(batch.content)
        return corpus.states(), kept + writer.shards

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
        reading = self._reading
        # Options that are newer than the format are left out unless they are used.
        newer = ["separator", "delimiter", "no_quoting", "skip_bad_records"]
        newer += ["max_document_bytes"] * reading.skip_bad_records
        used = {x: getattr(reading, x) for x in newer if getattr(reading, x) != getattr(_USUAL, x)}
        return {
            "vocab_size": self._encoder.vocab_size,
            "end_token_id": self._encoder.end_id,
            "add_special_tokens": self._encoder.add_special_tokens,
            "split_special_tokens": self._encoder.split_special_tokens,
            "tokenizer_sha256": self._encoder.sha256,
            "options": {
                "format": self._options.reading["format"],
                "field": reading.field[0] if len(reading.field) == 1 else list(reading.field),
                "documents": reading.documents,
                "encoding": reading.encoding,
                "shard_tokens": self._options.shard_tokens,
                **used,
            },
        }

    def _source_facts(self, states: list[FileState]) -> dict[str, object]:
        keys = ["documents", *["skipped", "skipped_records"] * self._reading.skip_bad_records]
        sources: list[dict[str, Any]] = [
            {"path": path} | {key: value for key, value in state.items() if key in keys}
            for path, state in zip(self._paths, states, strict=True)
        ]
        bad = next((source for source in sources if source.get("skipped")), None)
        if bad and not any(source["documents"] for source in sources):
            raise ValueError(f"all records are bad. {bad['path']}: {bad['skipped_records'][0]}")
        return {"sources": sources, "source_xxh128": [state["xxh128"] for state in states]}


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
