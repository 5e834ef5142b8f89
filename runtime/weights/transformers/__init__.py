"""The tensors of a model that transformers computes. Their canonical names are those of its parameters there."""

import os

# Some models would download kernels from the hub, and run them.
os.environ["USE_HUB_KERNELS"] = "0"
