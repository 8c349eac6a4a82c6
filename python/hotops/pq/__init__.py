"""k-means, product quantisation and PQk-means."""

from hotops.pq._encoder import PQEncoder
from hotops.pq._float_kmeans import KMeans
from hotops.pq._kmeans import PQKMeans
from hotops.pq._select_k import select_k

__all__ = ["KMeans", "PQEncoder", "PQKMeans", "select_k"]
