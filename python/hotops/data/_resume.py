"""Proves that the shards in a folder hold the documents of today's input files.

Paths, sizes and times are not used. Documents are the same if they come from bytes with the
checksum that the earlier run noted, or else if encoding them again gives the stored ids.
"""

import itertools
import json
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from hotops.data._corpus import Batch, Corpus, has_checksum, place
from hotops.data._folder import ADVICE, MANIFEST
from hotops.data._shards import StoredDocuments, find_shard
from hotops.data._source import Advance, Source


def batches_after(stored: StoredDocuments, start: int, batches: Iterator[Batch]) -> Iterator[Batch]:
    """Checks that they start with a stopped run's documents from `start` on. Returns the rest."""
    end, rest = _compare(batches, stored, start, len(stored))
    if end == len(stored):
        return itertools.chain([rest] if rest else [], batches)
    problem = "no file has all that is"
    if rest:
        problem = f"{place(rest.source, rest.numbers[0])} is not the document that is"
    raise ValueError(
        f"cannot resume, as the runs differ in the files: {problem} stored in "
        f"{stored.file_of(end)}. Give the stopped run's files and options, or delete that shard "
        "to have it and the later ones written again"
    )


class FinishedRun:
    """A folder that has a manifest. Any difference from today's run is a FileExistsError."""

    def __init__(self, folder: Path, facts: Mapping[str, Any], source_count: int) -> None:
        self._folder = folder
        try:
            self.manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
            different = [key for key, value in facts.items() if self.manifest[key] != value]
            counts = [source["documents"] for source in self.manifest["sources"]]
            shards = self.manifest["shards"]
        except (ValueError, KeyError, TypeError):
            raise FileExistsError(
                f"{folder}: the folder is not empty, and its {MANIFEST} is damaged or not that "
                f"of token shards. {ADVICE}"
            ) from None
        if different:
            raise self._refusal(f"with other {different[0]}: {self.manifest[different[0]]}")
        if len(counts) != source_count:
            raise self._refusal(f"on {len(counts):,} files, not {source_count:,}")
        for index, shard in enumerate(shards):
            if find_shard(folder, index) != shard:
                raise self._refusal(f"but its shard {index} is missing or damaged")
        self.stored = StoredDocuments(folder, shards)
        self._starts = [0, *itertools.accumulate(counts)]

    def check(self, index: int, source: Source, corpus: Corpus, advance: Advance) -> None:
        """Checks that the run's `index`th file gave the documents of `source`, as `corpus` has."""
        path = self.manifest["sources"][index]["path"]
        start, stop = self._starts[index : index + 2]
        # The name decides how the bytes are read. Manifests need not have checksums.
        checksums = self.manifest.get("source_xxh128") if path == str(source.path) else None
        if checksums and has_checksum(source, None, checksums[index], advance):
            advance(source.path.stat().st_size)
            return
        with closing(corpus.batches()) as batches:
            end, rest = _compare(batches, self.stored, start, stop)
            if end < stop or rest or next(batches, None):
                raise self._refusal(f"but on other documents than {source.path} has")

    def _refusal(self, detail: str) -> FileExistsError:
        return FileExistsError(f"{self._folder}: a run has finished there, {detail}. {ADVICE}")


def _compare(
    batches: Iterator[Batch], stored: StoredDocuments, start: int, stop: int
) -> tuple[int, Batch | None]:
    """The first stored document that isn't matched, and what is left of the last batch taken."""
    while start < stop and (batch := next(batches, None)):
        equal = stored.count_equal(start, batch.content[: stop - start])
        start += equal
        if equal < len(batch.numbers):
            return start, batch.after(equal)
    return start, None
