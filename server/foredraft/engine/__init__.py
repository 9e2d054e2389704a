"""The step, the scheduler, sequences and the prefix cache."""
