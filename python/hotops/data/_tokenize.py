"""Tokenizes a corpus into a folder of token shards, on one or several ranks."""

import argparse
import hashlib
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from hotops._arguments import checked_int
from hotops._lockstep import Lockstep
from hotops._torchrun import torchrun_group
from hotops.data._records import Advance, ReadOptions, Source, format_of
from hotops.data._shards import ShardWriter, narrowest_dtype, writing_shards
from hotops.data._sharing import Progress, own_files
from hotops.data._unfinished import finished_run
from hotops.tokenizer._inputs import thread_count
from hotops.tokenizer._tokenizer import Tokenizer

Packed: TypeAlias = tuple[NDArray[np.int32], NDArray[np.int64]]
Batch: TypeAlias = list[tuple[Source, int, bytes]]

_BATCH_BYTES = 16 << 20
_BATCH_DOCUMENTS = 1 << 16
_EACH_RANKS_OWN_OPTIONS = ("run", "tokenizer", "threads", "quiet")
_FILE_OPTIONS = ("format", "field", "documents", "encoding", "shard_tokens")
# With the files and the tokenizer, these decide what the shards hold.
_OPTIONS_OF_THE_RESULT = (*_FILE_OPTIONS, "end_token", "add_special_tokens", "split_special_tokens")


def tokenize(options: argparse.Namespace) -> None:
    with torchrun_group(on_gpu=False) as group:
        ranks = Lockstep(group)
        with ranks.failing_together():
            _tokenize(options, ranks)


def _tokenize(options: argparse.Namespace, ranks: Lockstep) -> None:
    shard_tokens = checked_int("--shard-tokens", options.shard_tokens, 1, 2**62)
    sources = _sources(options)
    encoder = _Encoder(options)
    sizes = [source.path.stat().st_size for source in sources]
    shared = {
        name: value for name, value in vars(options).items() if name not in _EACH_RANKS_OWN_OPTIONS
    }
    ranks.agree(**shared, file_sizes=sizes, tokenizer_sha256=encoder.sha256)
    facts = _facts(options, encoder)
    if options.resume:
        finished = finished_run(options.out, options.files, facts) if ranks.leads else None
        if any(ranks.exchange(finished is not None)):
            if finished is not None:
                _print_summary(options.out, finished)
            return
    own = [sources[index] for index in own_files(sizes, ranks)]
    settings = _settings(options, own, encoder, ranks)
    dtype = narrowest_dtype(encoder.id_bound - 1)
    with (
        writing_shards(
            options.out, dtype, shard_tokens, ranks, settings, resume=options.resume
        ) as writer,
        _progress_bar(options, shown=ranks.leads and not options.quiet) as bar,
    ):
        if ranks.leads:
            encoder.tokenizer.save(writer.new_path("tokenizer.json"))
        progress = Progress(ranks, bar)
        own_counts = _store(own, encoder, writer, progress)
        own_shards = writer.close(own_counts)
        progress.wait_for_the_others()
        counts = [count for theirs in ranks.exchange(own_counts) for count in theirs]
        _, *later_shards = ranks.exchange(own_shards)
        if not ranks.leads:
            return
        # From here on the files are rank 0's alone, so no other can spoil a folder that it ends.
        writer.take_over([shard for theirs in later_shards for shard in theirs])
        listed = [
            {"path": str(source.path), "documents": count}
            for source, count in zip(sources, counts, strict=True)
        ]
        manifest = writer.finish({**facts, "sources": listed})
    _print_summary(options.out, manifest)


def _facts(options: argparse.Namespace, encoder: "_Encoder") -> dict[str, object]:
    """Those of the manifest that are known before the run."""
    return {
        "vocab_size": encoder.id_bound,
        "end_token_id": encoder.end_id,
        "add_special_tokens": options.add_special_tokens,
        "split_special_tokens": options.split_special_tokens,
        "tokenizer_sha256": encoder.sha256,
        "options": {name: getattr(options, name) for name in _FILE_OPTIONS},
    }


def _print_summary(folder: Path, manifest: dict[str, Any]) -> None:
    for source in manifest["sources"]:
        if source["documents"] == 0:
            print(f"hotops tokenize: warning: {source['path']} holds no document", file=sys.stderr)
    print(
        f"{folder}: documents {manifest['documents']:,}, tokens {manifest['tokens']:,}, "
        f"shards {len(manifest['shards']):,}, dtype {manifest['dtype']}"
    )


def _settings(
    options: argparse.Namespace, own: list[Source], encoder: "_Encoder", ranks: Lockstep
) -> dict[str, object]:
    """What a run must share with the stopped one that it resumes."""
    files = []
    for source in own:
        facts = source.path.stat()
        files.append(f"{source.path} ({facts.st_size:,} bytes, mtime {facts.st_mtime_ns} ns)")
    return {
        "the number of ranks": ranks.size,
        "the files": [file for theirs in ranks.exchange(files) for file in theirs],
        "the tokenizer's SHA-256": encoder.sha256,
        **{
            f"--{name.replace('_', '-')}": getattr(options, name) for name in _OPTIONS_OF_THE_RESULT
        },
    }


def _store(
    sources: list[Source], encoder: "_Encoder", writer: ShardWriter, progress: Progress
) -> list[int]:
    """Adds the documents that the writer lacks, and returns how many each source has."""
    counts, stored = writer.stored_so_far()
    progress.advance(sum(source.path.stat().st_size for source in sources[: len(counts)]))
    for batch in _batches(sources[len(counts) :], counts, progress.advance):
        if len(batch) > stored:
            writer.add(*encoder.encode(batch[stored:]))
            writer.note_counts(counts)
        stored = max(0, stored - len(batch))
        progress.report_if_due()
    return counts


class _Encoder:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._threads = thread_count(options.threads, "--threads")
        name = options.tokenizer
        is_file = name.endswith(".json") or Path(name).is_file()
        self.tokenizer = Tokenizer.from_file(name) if is_file else Tokenizer.from_pretrained(name)
        self.sha256 = hashlib.sha256(self.tokenizer._json).hexdigest()
        self.end_id = None
        if options.end_token is not None:
            self.end_id = self.tokenizer.token_to_id(options.end_token)
            if self.end_id is None:
                raise ValueError(f"--end-token: {name} has no token {options.end_token!r}")
        # A post-processor may add ids that the vocabulary lacks.
        added, _ = self._pack((b"",))
        self.id_bound = max(self.tokenizer.vocab_size, int(added.max(initial=0)) + 1)

    def encode(self, batch: Batch) -> Packed:
        try:
            ids, offsets = self._pack(tuple(text for _, _, text in batch))
        except ValueError:
            self._blame_a_document(batch)
            raise
        if self.end_id is None:
            return ids, offsets
        return np.insert(ids, offsets[1:], self.end_id), offsets + np.arange(len(offsets))

    def _pack(self, texts: tuple[bytes, ...]) -> Packed:
        # False: truncation and padding in the tokenizer's file must not reach a corpus.
        special = self._options.add_special_tokens, self._options.split_special_tokens
        return self.tokenizer._engine.encode_packed(texts, self._threads, *special, False)

    def _blame_a_document(self, batch: Batch) -> None:
        for source, number, text in batch:
            try:
                self._pack((text,))
            except ValueError as error:
                raise source.fault(number, str(error).removeprefix("text 0: ")) from None


def _sources(options: argparse.Namespace) -> list[Source]:
    """Finds a missing or unknown file before the long part."""
    try:
        io.TextIOWrapper(io.BytesIO(), options.encoding or "utf-8")
    except LookupError:
        raise ValueError(f"--encoding: expected a text encoding, got {options.encoding}") from None
    for path in options.files:
        if not path.exists():
            raise FileNotFoundError(f"{path}: there is no such file")
        if path.is_dir():
            raise IsADirectoryError(f"{path}: expected a file, but this is a folder")
        if options.resume and not path.is_file():
            raise ValueError(f"{path}: --resume needs files that can be read again, not a pipe")
    max_bytes = checked_int("--max-document-bytes", options.max_document_bytes, 1, 2**62)
    reading = ReadOptions(options.field, options.documents, options.encoding, max_bytes)
    return [Source(path, options.format or format_of(path), reading) for path in options.files]


def _progress_bar(options: argparse.Namespace, *, shown: bool) -> "tqdm[Any]":
    has_size = all(path.is_file() for path in options.files)
    return tqdm(
        desc="Tokenizing",
        total=sum(path.stat().st_size for path in options.files) if has_size else None,
        unit="B",
        unit_scale=True,
        leave=False,
        disable=not shown,
    )


def _batches(sources: list[Source], counts: list[int], advance: Advance) -> Iterator[Batch]:
    """All the documents in order. Appends each source's count to `counts`, once it has ended."""
    batch: Batch = []
    size = 0
    for source in sources:
        count = 0
        for number, text in source.documents(advance):
            count += 1
            batch.append((source, number, text))
            size += len(text)
            if size >= _BATCH_BYTES or len(batch) == _BATCH_DOCUMENTS:
                yield batch
                batch, size = [], 0
        counts.append(count)
    if batch:
        yield batch
