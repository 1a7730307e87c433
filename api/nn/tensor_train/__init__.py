"""Tensor-train embedding bags, with the interface of FBTT-Embedding."""

from pullback.nn.tensor_train.layers import TableBatchedTTEmbeddingBag, TTEmbeddingBag
from pullback.nn.tensor_train.optimizers import OptimType

__all__ = ["OptimType", "TTEmbeddingBag", "TableBatchedTTEmbeddingBag"]
