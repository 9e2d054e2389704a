import pytest

from foredraft.catalog.catalog import Catalog
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.recipe import Recipe
from foredraft.workers.open_model import open_model
from foredraft.workers.pool import ModelPool
from foredraft.workers.process.prompts import ChatSupport, PromptProcess
from foredraft.workers.settings import PoolSettings
from tests.support.server import PUPPET_ENGINE, write_recipe


@pytest.fixture(scope="session")
def opened(small_model):
    recipe = Recipe(model_name="opened", checkpoints={"main": str(small_model)})
    return open_model(ModelSpec(recipe, small_model), [])


@pytest.fixture
def new_pool(tmp_path, small_model, opened, monkeypatch):
    # These tests send tokens, so they need no prompt process.
    monkeypatch.setattr(PromptProcess, "describe", lambda *_: ChatSupport())
    for name in "abc":
        write_recipe(tmp_path / "recipes", name, small_model)
    for cue in ("refuse", "abort", "gate", "unfit"):
        write_recipe(tmp_path / "recipes", cue, small_model, labels=[cue])

    def make(*served, **settings):
        settings = {"first_backoff_seconds": 0.01, **settings}
        catalog = Catalog(tmp_path)
        recipes = [catalog.find(name).recipe for name in served]
        pool = ModelPool(catalog, PoolSettings(PUPPET_ENGINE, **settings), recipes)
        # Reading the vocabulary again for each test would double their time.
        pool._launcher.recent = [opened]
        make.made.append(pool)
        return pool

    make.made = []
    return make
