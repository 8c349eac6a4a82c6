"""k-means, product quantisation, PQk-means and de-duplication."""

from hotops.pq._dedup.near_duplicates import near_duplicates
from hotops.pq._encoder import PQEncoder
from hotops.pq._float_kmeans import KMeans
from hotops.pq._kmeans import PQKMeans
from hotops.pq._select_k import select_k

__all__ = ["KMeans", "PQEncoder", "PQKMeans", "near_duplicates", "select_k"]
