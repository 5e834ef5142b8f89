"""Failures that the user can act on. The command line shows their message, and no traceback of ours."""


class RunError(Exception):
    """Its one argument is the whole message, so that it survives pickling between processes."""


class InputError(RunError):
    """The user's data, code or weights are at fault, so a restart would meet the same failure."""


class RewardError(InputError):
    """Its message starts with the reward or the environment, which says more than the process that served it."""


class NonFiniteError(RunError):
    """A loss or gradient is NaN or infinite. Runs repeat exactly, so a restart would meet it again."""
