"""The work of the dedup command: vector files in, each row's representative out."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from hotops.pq._dedup.near_duplicates import near_duplicates
from hotops.pq._dedup.report import DuplicateReport
from hotops.pq._io.together import locked, stored_together
from hotops.pq._io.vector_files import VectorFiles


def dedup_files(
    paths: Sequence[Path], columns: Sequence[str], output: Path, **options: Any
) -> DuplicateReport:
    """`options` are those of `near_duplicates`."""
    if "TORCHELASTIC_RUN_ID" in os.environ and (ranks := int(os.environ["WORLD_SIZE"])) > 1:
        raise RuntimeError(
            f"it runs in one process, but torchrun started {ranks}: use python -m hotops dedup"
        )
    with locked([output]), stored_together() as new:
        files = VectorFiles(paths, columns, outputs=[output])
        # Made first, so that a full disk is noticed before the work.
        stored = new.array(output, np.int64, files.count)
        rows = range(files.count)
        with files.naming_bad_rows(rows):
            stored[:], report = near_duplicates(
                files.chunks(rows, keep=True), return_report=True, **options
            )
    return cast(DuplicateReport, report)
