"""The benchmark's error."""

from foredraft.contracts.errors import ForedraftError


class BenchError(ForedraftError):
    """An option, a file or a server keeps the benchmark from going on."""
