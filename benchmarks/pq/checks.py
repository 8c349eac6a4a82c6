"""Brute force in torch ops, to check a sample of the PQ benchmark's results.

Each multiply and add is a separate op, so nothing is fused and results must match bit for bit.
"""

import torch
from numpy.typing import NDArray
from torch import Tensor

from hotops.pq import PQEncoder, PQKMeans

Array = Tensor | NDArray

SAMPLE_ROWS = {"cuda": 20_000, "cpu": 200}
CHUNK_VALUES = 1 << 24


def check_codes(encoder: PQEncoder, rows: Array, codes: Array, device: torch.device) -> int:
    """Raises unless the sampled codes are right, and returns how many there were."""
    rows, codes = _sample(device, rows, codes)
    return _compare("codes", codes, _encode(encoder.codewords, rows)[0])


def check_labels(kmeans: PQKMeans, codes: Array, labels: Array, device: torch.device) -> int:
    """Raises unless the sampled labels are right, and returns how many there were."""
    codewords = torch.from_numpy(kmeans.encoder.codewords).to(device)
    centers = torch.from_numpy(kmeans.cluster_centers_).to(device).long()
    tables = _squared_distances(codewords.transpose(0, 1), codewords).transpose(0, 1)
    codes, labels = _sample(device, codes, labels)
    expected = []
    for part in codes.long().split(CHUNK_VALUES // len(centers)):
        distances = codewords.new_zeros(len(part), len(centers))
        for table, ours, theirs in zip(tables, part.T, centers.T, strict=True):
            distances += table[ours][:, theirs]
        expected.append(distances.argmin(1))
    return _compare("labels", labels, torch.cat(expected))


def squared_error(codewords: NDArray, rows: Tensor) -> float:
    """The mean squared distance of a row to its nearest codewords."""
    return float(_encode(codewords, rows)[1].double().sum()) / len(rows)


def _encode(codewords: NDArray, rows: Tensor) -> tuple[Tensor, Tensor]:
    m, k, subvector_width = codewords.shape
    on_device = torch.from_numpy(codewords).to(rows.device)
    parts = rows.float().reshape(-1, m, subvector_width).split(CHUNK_VALUES // (m * k))
    errors, codes = zip(
        *(_squared_distances(part, on_device).min(2) for part in parts), strict=True
    )
    return torch.cat(codes), torch.cat(errors)


def _squared_distances(subvectors: Tensor, codewords: Tensor) -> Tensor:
    """[rows, m, k], from subvectors [rows, m, width] and codewords [m, k, width]."""
    total = subvectors.new_zeros(len(subvectors), *codewords.shape[:2])
    for column in range(subvectors.shape[2]):
        difference = subvectors[:, :, None, column] - codewords[:, :, column]
        total += difference * difference
    return total


def _sample(device: torch.device, *arrays: Array) -> list[Tensor]:
    count = len(arrays[0])
    chosen = torch.cat([torch.randint(count, (SAMPLE_ROWS[device.type] - 1,)), torch.tensor([-1])])
    return [torch.as_tensor(array)[chosen].to(device) for array in arrays]


def _compare(name: str, actual: Tensor, expected: Tensor) -> int:
    if wrong := int((actual != expected).sum()):
        raise AssertionError(f"{wrong} of {actual.numel()} sampled {name} differ from brute force")
    return len(actual)
