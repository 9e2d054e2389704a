import sys
from pathlib import Path

from tests.support.server import serve_model, stream_events

PROGRAM = Path(__file__).with_name("third_party.py")


def third_party_server(home, released, engine_factory, **arguments):
    server = serve_model(home, released / "tiny-llama.gguf", **arguments)
    server.command = [sys.executable, PROGRAM, engine_factory, "small"]
    return server


def complete(server, **fields):
    return server.http.post("/v1/completions", json={"prompt": "ba be bi", **fields})


def test_an_engine_with_only_the_released_protocol_serves_and_is_counted(released, tmp_path):
    with third_party_server(tmp_path, released, "third_party:CountingEngine") as server:
        whole = complete(server, max_tokens=3).json()
        chunks = stream_events(complete(server, max_tokens=2, stream=True))
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "0 1 "
        assert whole["choices"][0]["text"] == "0 1 2 "
        assert server.metric("foredraft_generation_tokens_total") == 5
        assert server.metric("foredraft_prompt_tokens_total") == 2 * whole["usage"]["prompt_tokens"]
        assert server.metric("foredraft_prefix_cache_hits_total") == 2
        assert server.metric("foredraft_spec_decode_num_accepted_tokens_total") == 4
        server.http.post("/v1/unload").raise_for_status()
        assert server.model_processes() == []
    assert "ERROR" not in server.log


def test_the_released_default_factory_runs_an_installed_processor(released, tmp_path):
    metadata = tmp_path / "site" / "spelling-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: spelling\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[foredraft.logits_processors]\nspelling = third_party:Spelling\n"
    )
    sampling = {"processors": [{"name": "spelling", "options": {"word": "Mississippi"}}]}
    server = third_party_server(
        tmp_path,
        released,
        "foredraft.engine.loading:load_engine",
        sections={"sampling": sampling},
        import_from=metadata.parent,
    )
    with server:
        assert complete(server, max_tokens=11).json()["choices"][0]["text"] == "Mississippi"
