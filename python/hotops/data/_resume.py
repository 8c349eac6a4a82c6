"""Proves that the shards in a folder hold the documents of today's input files.

Paths, sizes and times are not used. Documents are the same if they come from bytes with the
checksum that the earlier run noted, or else if encoding them again gives the stored ids.
"""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hotops.data._corpus import Corpus, Document, FileState, batches
from hotops.data._encoder import Encoder
from hotops.data._folder import ADVICE, MANIFEST
from hotops.data._records import Advance, Source
from hotops.data._shards import StoredDocuments, find_shard


def documents_after(
    stored: StoredDocuments, corpus: Corpus, states: Sequence[FileState], encoder: Encoder
) -> Iterator[Document]:
    """Checks that the corpus starts with a stopped run's documents, and returns the others."""
    start = corpus.skip_unchanged(states, len(stored))
    documents = corpus.documents()
    end, different = _compare(
        itertools.islice(documents, len(stored) - start), stored, start, encoder
    )
    if end == len(stored):
        return documents
    shard = stored.file_of(end)
    problem = f"{different} is not the document that is" if different else "no file has all that is"
    raise ValueError(
        f"cannot resume, as the runs differ in the files: {problem} stored in {shard}. Give the "
        "stopped run's files and options, or delete that shard to have it and the later ones "
        "written again"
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
        self._stored = StoredDocuments(folder, shards)
        self._starts = [0, *itertools.accumulate(counts)]

    def check(self, index: int, source: Source, encoder: Encoder, advance: Advance) -> None:
        """Checks that the shards hold this file's documents for the run's `index`th file."""
        path = self.manifest["sources"][index]["path"]
        start, stop = self._starts[index : index + 2]
        # The name decides how the bytes are read. Manifests need not have checksums.
        checksums = self.manifest.get("source_sha256") if path == str(source.path) else None
        if checksums and source.path.is_file() and checksums[index] == source.sha256(None, advance):
            advance(source.path.stat().st_size)
            return
        documents = Corpus([source], advance).documents()
        if _compare(documents, self._stored, start, encoder) != (stop, None):
            raise self._refusal(f"but on other documents than {source.path} has")

    def _refusal(self, detail: str) -> FileExistsError:
        return FileExistsError(f"{self._folder}: a run has finished there, {detail}. {ADVICE}")


def _compare(
    documents: Iterable[Document], stored: StoredDocuments, start: int, encoder: Encoder
) -> tuple[int, str | None]:
    """The number of the first stored document that isn't matched, and the input that differs."""
    for batch in batches(documents):
        equal = stored.count_equal(start, *encoder.encode(batch))
        start += equal
        if equal < len(batch):
            source, number, _ = batch[equal]
            return start, source.place(number)
    return start, None
