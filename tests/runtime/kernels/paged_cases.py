"""Rows of many lengths on scattered pages, whose unused slots hold NaN."""

import torch

from distrl.compiler.plan.paging import PAGE_TOKENS, pages_for

# KV heads, queries of each, and the head's size.
SHAPES = [(3, 3, 64), (1, 7, 128), (2, 1, 16), (2, 2, 80)]
LENGTHS = [1, 16, 17, 150]


def largest_error(kernel, shape, dtype, device="cpu", window=0):
    (heads, group, size), generator = shape, torch.Generator().manual_seed(0)
    pages = torch.randperm(sum(map(pages_for, LENGTHS)), generator=generator).split(list(map(pages_for, LENGTHS)))
    memory = torch.full((2, sum(map(len, pages)), PAGE_TOKENS * heads * size), torch.nan, dtype=dtype, device=device)
    cached = kernel.view(memory, heads)
    query = (2 * torch.randn(len(LENGTHS), heads * group, size, generator=generator)).to(dtype)
    wholes = [torch.randn(2, length, heads, size, generator=generator).to(dtype) for length in LENGTHS]
    expected = []
    for own, queries, whole in zip(pages, query.double(), wholes, strict=True):
        places = torch.arange(whole.shape[1] - 1)
        for half in range(2):
            cached[half][own[places // PAGE_TOKENS], places % PAGE_TOKENS] = whole[half, :-1].to(device)
        keys, values = whole[:, -window:].double().repeat_interleave(group, 2)
        weights = (torch.einsum("hd,thd->ht", queries, keys) / size**0.5).softmax(1)
        expected.append(torch.einsum("ht,thd->hd", weights, values))
    table = torch.nn.utils.rnn.pad_sequence(pages, batch_first=True).int().to(device)
    key, value = torch.stack([whole[:, -1] for whole in wholes], 1).to(device)
    output = kernel(query.to(device), key, value, cached, table, torch.tensor(LENGTHS, device=device) - 1, window)
    return float((output.cpu() - torch.stack(expected)).abs().max())
