import pytest

from foredraft.llama.heads.runner import HeadRunner
from tests.heads.pairs import PAIRS


@pytest.fixture(scope="session", params=PAIRS)
def pair(request):
    return PAIRS[request.param]


@pytest.fixture(scope="session")
def files(pair, tmp_path_factory):
    return pair.write(tmp_path_factory.mktemp("heads"))


@pytest.fixture
def head_passes(monkeypatch):
    """The rows of each pass that any head runs. Several MTP layers share one pass's count."""
    passes, run = [], HeadRunner._run

    def counted(self, batch):
        is_layered = self.model.vocabulary.architecture == "mimo2"
        passes.append(batch.n_tokens / (4 if is_layered else 1))
        return run(self, batch)

    monkeypatch.setattr(HeadRunner, "_run", counted)
    return passes


@pytest.fixture(autouse=True)
def failures(caplog):
    """A head recovers from a failed pass, which would hide a fault from most tests."""
    yield caplog
    assert [record.message for record in caplog.get_records("call")] == []
