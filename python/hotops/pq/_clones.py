"""Keeps the two steps of a cloned scikit-learn pipeline on the same codewords.

scikit-learn clones each step of a pipeline on its own, and with `memory=` it clones only the
encoder. The k-means step then still holds the original encoder, but gets codes from the clone. So
an encoder that takes part in cloning records a fingerprint of its latest codes, and the k-means fit
looks up the encoder that made the codes it is given.
"""

import hashlib
import threading
import weakref
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

if TYPE_CHECKING:
    from hotops.pq._encoder import PQEncoder

_FINGERPRINT_ROWS = 256

_lock = threading.Lock()
# In the order in which they were recorded.
_latest_codes: "weakref.WeakKeyDictionary[PQEncoder, bytes]" = weakref.WeakKeyDictionary()


def fingerprint(codes: object) -> bytes | None:
    """A hash of the shape and of evenly spaced rows. A source of chunks has none."""
    if hasattr(codes, "columns"):
        codes = np.asarray(codes)
    if not isinstance(codes, Tensor | np.ndarray) or codes.ndim != 2:
        return None
    rows = codes[:: len(codes) // _FINGERPRINT_ROWS + 1]
    return hashlib.sha256(repr((len(codes), rows.tolist())).encode()).digest()


def record(encoder: "PQEncoder", codes_fingerprint: bytes | None) -> None:
    with _lock:
        _latest_codes.pop(encoder, None)
        if codes_fingerprint is not None:
            _latest_codes[encoder] = codes_fingerprint


def maker_of(codes: object, given: "PQEncoder") -> "PQEncoder":
    """The encoder that recorded these codes last, if any did and `given` takes part in cloning."""
    if not given._is_cloned:
        return given
    wanted = fingerprint(codes)
    with _lock:
        makers = [encoder for encoder, theirs in _latest_codes.items() if theirs == wanted]
    return makers[-1] if makers else given
