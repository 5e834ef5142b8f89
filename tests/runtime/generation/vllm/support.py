"""Small models that every build of vLLM has kernels for, and what transformers makes of a completion."""

import torch

from tests.runtime.engine.reference import save_model

SIZES = {"layers": 2, "hidden": 64, "head_size": 16, "ffn": 64, "vocab": 261, "context": 128}


def small_model(folder, family, **sizes):
    return save_model(folder, family, **SIZES | sizes)


@torch.no_grad()
def their_logits(theirs, prompt, tokens):
    return theirs(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1].float()


def chosen(logits, tokens):
    return logits.log_softmax(-1)[range(len(tokens)), tokens]


def gap(theirs, prompt, tokens, log_probs):
    return float((chosen(their_logits(theirs, prompt, tokens), tokens) - torch.as_tensor(log_probs)).abs().max())


def assert_greedy(theirs, prompt, tokens, log_probs):
    assert their_logits(theirs, prompt, tokens).argmax(-1).tolist() == tokens
    found = gap(theirs, prompt, tokens, log_probs)
    assert found < 1e-4
    return found
