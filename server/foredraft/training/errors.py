"""Training's error."""

from foredraft.contracts.errors import ForedraftError


class TrainingError(ForedraftError):
    """The model, the prompts or the output file keep heads from being trained."""
