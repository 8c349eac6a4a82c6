"""The cluster command's options: which go together, and the method and estimator that they mean."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from hotops._arguments import checked_int
from hotops._lockstep import Group
from hotops.pq._codebook import MAX_CENTERS, MAX_CODEWORDS
from hotops.pq._encoder import PQEncoder
from hotops.pq._float_kmeans import KMeans
from hotops.pq._kmeans import PQKMeans
from hotops.pq._padding import DEFAULT_M

Model: TypeAlias = KMeans | PQKMeans

METHODS = {"kmeans": "k-means", "kmeans-codes": "k-means over PQ codes", "pq": "PQk-means"}

# "auto" rereads up to this many values at each iteration: about what a large GPU holds as float32.
_MOST_VALUES_TO_REREAD = 20_000_000_000
# Centres that are codes lose too much of wider vectors.
_WIDEST_FOR_PQ = 128
_COLUMNS_PER_PIECE = 8
# Wide rows are costly to reread, and 256 codewords need few of them.
_ENCODER_ROWS = {"pq": 10_000_000, "kmeans-codes": 100_000}

_ENCODER_OPTIONS = ("m", "codewords", "encoder_iterations", "encoder_rows")
_PQ_OPTIONS = (*_ENCODER_OPTIONS, "empty_clusters")
_ITERATION_OPTIONS = ("tol", "empty_clusters", "checkpoint")
_FIT_OPTIONS = (
    *("clusters", "model", "method", "metric", "iterations", "seed"),
    *_ENCODER_OPTIONS,
    *_ITERATION_OPTIONS,
)


@dataclass(frozen=True)
class Options:
    """The options that `--help` describes. None stands for one that wasn't given."""

    files: list[Path]
    columns: list[str]
    labels: Path
    distances: Path | None
    assign: Path | None
    clusters: int | None
    model: Path | None
    method: str | None
    metric: str | None
    iterations: int | None
    tol: float | None
    seed: int | None
    checkpoint: Path | None
    m: int | None
    codewords: int | None
    encoder_iterations: int | None
    encoder_rows: int | None
    empty_clusters: str | None
    device: str
    memory_budget: int | None
    quiet: bool

    def __post_init__(self) -> None:
        if self.assign is not None:
            self._refuse(_FIT_OPTIONS, "--assign, which fits nothing")
        elif self.clusters is None or self.model is None:
            raise ValueError("expected --clusters and --model, or --assign with a saved model")
        if self.iterations == 0:
            self._refuse(_ITERATION_OPTIONS, "--iterations 0")
        if self.method == "kmeans":
            self._refuse(_PQ_OPTIONS, "--method kmeans")
        if self.method == "kmeans-codes":
            self._refuse(("empty_clusters",), "--method kmeans-codes, which always re-seeds")

    def first_given(self, names: tuple[str, ...]) -> str | None:
        given = (name for name in names if getattr(self, name) is not None)
        return next((f"--{name.replace('_', '-')}" for name in given), None)

    def _refuse(self, names: tuple[str, ...], cause: str) -> None:
        if option := self.first_given(names):
            raise ValueError(f"{option} has no effect with {cause}")


def chosen_method(options: Options, count: int, width: int, *, resumes_pq: bool) -> tuple[str, str]:
    """The method and the reason for it. Nothing about the machine counts, so results repeat."""
    if options.method in METHODS:
        method, reason = options.method, f"--method is {options.method}"
    elif option := options.first_given(_PQ_OPTIONS):
        method, reason = "pq", f"{option} is given"
    elif resumes_pq:
        method, reason = "pq", "the checkpoint comes from it"
    elif count * width <= _MOST_VALUES_TO_REREAD:
        method, reason = "kmeans", f"there are at most {_MOST_VALUES_TO_REREAD:,} values"
    else:
        suits_pq = width <= _WIDEST_FOR_PQ and options.metric != "cosine"
        method = "pq" if suits_pq else "kmeans-codes"
        reason = f"there are more than {_MOST_VALUES_TO_REREAD:,} values"
    if method == "pq" and options.metric == "cosine":
        raise ValueError(
            f"PQk-means has no --metric cosine, and is the method because {reason}. "
            "Pass --method kmeans-codes or --method kmeans"
        )
    return method, reason


def method_of(model: Model) -> str:
    if isinstance(model, PQKMeans):
        return "pq"
    return "kmeans" if model.encoder is None else "kmeans-codes"


def metric_of(model: Model) -> str:
    return "l2" if isinstance(model, PQKMeans) else model.metric


def new_model(
    options: Options, method: str, count: int, width: int, verbose: bool, group: Group
) -> Model:
    clusters = checked_int("--clusters", options.clusters, 1, MAX_CENTERS)
    _check_rows("--clusters", clusters, count)
    iterations = checked_int("--iterations", _or(options.iterations, 20), 0)
    settings: dict[str, Any] = {
        name: value
        for name in ("tol", "seed", "empty_clusters")
        if (value := getattr(options, name)) is not None
    }
    settings |= {"verbose": verbose, "process_group": group}
    if method == "pq":
        encoder = _new_encoder(options, DEFAULT_M, count, width, group)
        return PQKMeans(encoder, clusters, iterations, **settings)
    if method == "kmeans-codes":
        m = min(width, max(DEFAULT_M, -(-width // _COLUMNS_PER_PIECE)))
        settings["encoder"] = _new_encoder(options, m, count, width, group)
    return KMeans(clusters, iterations, metric=options.metric or "l2", **settings)


def encoder_rows(options: Options, model: Model, encoder: PQEncoder) -> int:
    """The fewest rows to train the encoder on."""
    rows = _or(options.encoder_rows, _ENCODER_ROWS[method_of(model)])
    return checked_int("--encoder-rows", rows, encoder.k)


def _new_encoder(options: Options, m: int, count: int, width: int, group: Group) -> PQEncoder:
    codewords = checked_int("--codewords", _or(options.codewords, MAX_CODEWORDS), 1, MAX_CODEWORDS)
    _check_rows("--codewords", codewords, count)
    return PQEncoder(
        codewords,
        checked_int("--m", _or(options.m, m), 1, max(width, DEFAULT_M)),
        checked_int("--encoder-iterations", _or(options.encoder_iterations, 20), 0),
        seed=_or(options.seed, 0),
        process_group=group,
    )


def _check_rows(option: str, least: int, count: int) -> None:
    if count < least:
        raise ValueError(f"expected at least as many rows as {option} {least}, but got {count}")


def _or(given: int | None, default: int) -> int:
    return default if given is None else given
