"""Processes that may die, for all that runs a template or native code on a client's input."""

from foredraft.contracts.errors import ForedraftError

# What a call may take, beyond what its process holds once it is set up.
MEMORY_BYTES = 1 << 30


class StoppedError(ForedraftError):
    """A call passed a limit, or crashed. The message is a clause, such as "it took too long"."""
