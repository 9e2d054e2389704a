"""Keeps "foredraft.engine.loading:load_engine" working as an `engine_factory`."""

from foredraft.loading.engine import check_spec, load_engine

__all__ = ["check_spec", "load_engine"]
