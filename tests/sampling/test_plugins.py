import pytest

from foredraft.contracts.errors import ModelFailedError, ModelLoadError
from foredraft.contracts.recipe import ProcessorConfig, SamplingConfig
from foredraft.sampling.plugins import check_processors
from tests.sampling.fakes import row_of, sample_all, sampler

pytestmark = pytest.mark.usefixtures("installed_processors")
ROW = row_of({3: 2.0, 4: 1.0})


def test_an_installed_processor_runs_afresh_for_each_request():
    processors = [ProcessorConfig(name="rotating-ban", options={"period": 3})]
    check_processors(SamplingConfig(processors=processors))
    for _ in range(2):
        assert sample_all(sampler(temperature=0, processors=processors), [ROW] * 4) == [3, 3, 4, 3]


@pytest.mark.parametrize(
    ("name", "message"),
    [("rotating", "'rotating'.*rotating-ban"), ("unimportable", "'unimportable'.*no_such_module")],
)
def test_a_processor_that_cannot_be_loaded_fails_the_load(name, message):
    with pytest.raises(ModelLoadError, match=message):
        check_processors(SamplingConfig(processors=[{"name": name}]))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (None, "KeyError"),
        ("exit", "giving up"),
        ("shape", "shape"),
        ("nan", "NaN"),
        ("commit", "cannot commit"),
    ],
)
def test_a_processors_fault_names_it(fault, cause):
    processors = [{"name": "faulty", "options": {"fault": fault} if fault else {}}]
    with pytest.raises(ModelFailedError, match=f"'faulty' failed.*{cause}"):
        sampler(processors=processors).sample(ROW)
