"""Drop-in layers for torch, whose forward and backward passes are compiled by pullback."""

from pullback.nn import functional
from pullback.nn.convolution import Conv2d
from pullback.nn.private import PrivateConv2d, PrivateGroupNorm, PrivateLinear
from pullback.nn.sampling import DeformConv2d
from pullback.nn.tensor_train import OptimType, TableBatchedTTEmbeddingBag, TTEmbeddingBag

__all__ = [
    "Conv2d",
    "DeformConv2d",
    "OptimType",
    "PrivateConv2d",
    "PrivateGroupNorm",
    "PrivateLinear",
    "TTEmbeddingBag",
    "TableBatchedTTEmbeddingBag",
    "functional",
]
