import sys
from pathlib import Path

from tests.support.server import serve_model

PROGRAM = Path(__file__).with_name("third_party.py")


def test_a_server_started_from_python_runs_an_installed_processor(released, tmp_path):
    metadata = tmp_path / "site" / "spelling-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: spelling\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[foredraft.logits_processors]\nspelling = third_party:Spelling\n"
    )
    sampling = {"processors": [{"name": "spelling", "options": {"word": "Mississippi"}}]}
    model, sections = released / "tiny-llama.gguf", {"sampling": sampling}
    server = serve_model(tmp_path, model, sections=sections, import_from=metadata.parent)
    server.command = [sys.executable, PROGRAM, "small"]
    with server:
        reply = server.http.post("/v1/completions", json={"prompt": "ba be bi", "max_tokens": 11})
        assert reply.json()["choices"][0]["text"] == "Mississippi"
