"""Sparse decode attention over an FP8 cache."""

from flagline.kernels.attention.api import pack_kv as pack_kv
from flagline.kernels.attention.api import sparse_decode as sparse_decode
from flagline.kernels.attention.split import pick_split as pick_split
