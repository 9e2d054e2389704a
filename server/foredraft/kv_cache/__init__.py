"""The KV cache: slots, rollback, checkpoints, and prefixes that were computed before."""
