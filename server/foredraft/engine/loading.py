"""Keeps "foredraft.engine.loading:load_engine" working as an `engine_factory`."""

from foredraft.loading.engine import load_engine

__all__ = ["load_engine"]
