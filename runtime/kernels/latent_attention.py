"""Latent attention of one new token for each row. All heads read one cached vector for each token.

The cache is [pages, PAGE_TOKENS, 1, width]. The whole vector is the key, and its first channels are the value.
"""

import torch
from torch import Tensor
from torch.nn import functional

from distrl.compiler.plan.paging import GATHERED_TOKENS, PAGE_TOKENS
from distrl.runtime.kernels.operator import operator


@operator("output")
def latent_attention(
    query: Tensor, cached: Tensor, table: Tensor, positions: Tensor, scale: float, output: Tensor
) -> None:
    """`output` has the value's width. The new tokens are in the cache already."""
    places = torch.arange(table.shape[1] * PAGE_TOKENS, device=table.device)
    tensors, rows = (query, table, positions[:, None], output), max(1, GATHERED_TOKENS // len(places))
    for queries, pages, last, result in zip(*(each.split(rows) for each in tensors), strict=True):
        own = places.minimum(last)  # slots beyond a row's end may hold anything
        latents = cached[pages.gather(1, own // PAGE_TOKENS), own % PAGE_TOKENS].transpose(1, 2)
        seen = (places <= last)[:, None, None]
        mixed = functional.scaled_dot_product_attention(queries[:, None], latents, latents, seen, scale=scale)
        result.copy_(mixed[:, 0, :, : result.shape[2]])
