from torch import Tensor


def over_the_batch(summed: Tensor) -> Tensor:
    """Takes and gives one number for each sample."""
    return (summed - summed.mean()) / (summed.std() + 1e-6)
