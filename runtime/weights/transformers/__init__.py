"""The tensors of a model that transformers computes. Their canonical names are those of its parameters there."""

from distrl.runtime.weights.transformers.compat import forbid_hub_kernels

forbid_hub_kernels()
