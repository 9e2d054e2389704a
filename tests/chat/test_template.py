import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from foredraft.chat.template import Template, TemplateError, TemplateLimitError
from foredraft.contracts.errors import InvalidRequestError, ModelLoadError


def render(source, seconds=10, **variables):
    return Template(source, seconds).render({"messages": [], **variables})


def test_templates_have_the_helpers_of_transformers():
    source = (
        "{{ {'b': '<é>', 'a': 1} | tojson }} {{ ('[1]' | from_json)[0] }} "
        "{{ strftime_now('%Y') | length }} "
        "{% for i in range(9) %}{% generation %}{{ i }}{% endgeneration %}{% break %}{% endfor %}"
    )
    assert render(source) == '{"b": "<é>", "a": 1} 1 4 0'


def test_a_templates_own_refusal_is_the_requests_fault():
    with pytest.raises(InvalidRequestError, match="Roles must alternate") as caught:
        render("{{ raise_exception('Roles must alternate') }}")
    assert caught.value.param == "messages"


def test_a_syntax_error_names_its_line():
    with pytest.raises(ModelLoadError, match="line 2"):
        render("fine\n{% if %}")


@pytest.mark.parametrize("source", ["{{ ''.__class__.__mro__ }}", "{% include 'other' %}"])
def test_a_template_reaches_neither_python_nor_files(source):
    with pytest.raises(TemplateError):
        render(source)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "long"),
        ("{{ nine ** (nine ** nine) > 0 }}", "long"),
        ("{% for i in range(99) %}{{ 'x' * 99999 }}{% endfor %}", "characters"),
        pytest.param(
            "{{ ('x' * nine ** 10) | length }}",
            "memory",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits memory"),
        ),
    ],
)
def test_a_runaway_template_is_stopped_and_the_next_one_runs(source, reason):
    with pytest.raises(TemplateLimitError, match=reason):
        render(source, seconds=0.2 if reason == "long" else 10, nine=9)
    assert render("{{ word }}", word="fine\ud800") == "fine\ud800"


def test_overlapping_renderings_reuse_their_processes(monkeypatch):
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(a) or popen(*a, **k))
    with ThreadPoolExecutor(4) as threads:
        for _ in range(4):
            jobs = [{"messages": [], "n": n} for n in range(8)]
            assert "".join(threads.map(Template("{{ n }}").render, jobs)) == "01234567"
    assert len(started) <= 4
