import pytest

from foredraft.sampling import plugins


@pytest.fixture
def installed_processors(tmp_path, monkeypatch):
    """Installs `example_processors` as a real distribution with entry points."""
    metadata = tmp_path / "example_processors-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: example-processors\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[foredraft.logits_processors]\n"
        "rotating-ban = tests.sampling.example_processors:RotatingBan\n"
        "faulty = tests.sampling.example_processors:Faulty\n"
        "unimportable = tests.sampling.no_such_module:Processor\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield
    plugins._factory.cache_clear()
