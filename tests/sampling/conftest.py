import zlib

import numpy as np
import pytest

from foredraft.sampling import plugins, sampler
from foredraft.sampling.constraint import Constraint
from foredraft.sampling.dry import Dry
from foredraft.sampling.mirostat import Mirostat
from foredraft.sampling.processors import LogitBias, OccurrencePenalty, RepeatPenalty
from foredraft.sampling.watermark import Watermark
from tests.sampling.example_processors import RotatingBan

_PROCESSORS = (LogitBias, RepeatPenalty, OccurrencePenalty, Dry, RotatingBan, Constraint)
_CALLS = [
    (sampler, "guide"),
    (sampler.Sampler, "sample"),
    (Mirostat, "floor"),
    *((kind, "process") for kind in _PROCESSORS),
    *((kind, "commit") for kind in (*_PROCESSORS, Mirostat, Watermark)),
]


@pytest.fixture
def processor_calls(monkeypatch):
    """Every call that a processor gets, with its token or a checksum of its rows' bits."""
    calls = []

    def recording(function):
        def recorded(*arguments):
            seen = [zlib.crc32(a) if isinstance(a, np.ndarray) else a for a in arguments]
            calls.append((function.__qualname__, *(a for a in seen if isinstance(a, int))))
            return function(*arguments)

        return recorded

    for owner, name in _CALLS:
        monkeypatch.setattr(owner, name, recording(getattr(owner, name)))
    return calls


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
