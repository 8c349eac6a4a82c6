"""The lines of docs/pq.md that exchange an encoder with faiss."""

import re
from pathlib import Path

import faiss
import numpy as np
import pytest
from pq_samples import assert_same

from hotops.pq import PQEncoder

PAGE = Path(__file__).parents[3] / "docs" / "pq.md"


def run_sample(lead_in, **names):
    sample = re.search(rf"{lead_in}:\s+```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    names |= {"faiss": faiss, "PQEncoder": PQEncoder}
    exec(sample, names)
    return names


@pytest.fixture
def vectors():
    """Continuous values, since faiss breaks ties in another way."""
    return np.random.default_rng(0).normal(size=(1000, 12)).astype(np.float32)


def test_to_faiss(vectors):
    encoder = PQEncoder(m=3, iterations=3).fit(vectors)
    names = run_sample("To faiss", encoder=encoder, vectors=vectors)
    assert_same(names["codes"], encoder.transform(vectors))
    assert_same(
        names["quantizer"].decode(names["codes"]), encoder.inverse_transform(names["codes"])
    )


def test_from_faiss(vectors):
    quantizer = faiss.ProductQuantizer(12, 3, 8)
    quantizer.cp.niter = 3
    quantizer.train(vectors)
    names = run_sample("From faiss", quantizer=quantizer, vectors=vectors)
    assert_same(names["codes"], quantizer.compute_codes(vectors))
    assert_same(
        names["encoder"].inverse_transform(names["codes"]), quantizer.decode(names["codes"])
    )
