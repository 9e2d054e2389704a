from tests.heads.pairs import PAIRS
from tests.support.server import serve_model
from tests.support.tiny_heads import eagle3_head
from tests.support.tiny_models import write_tiny_model


def test_a_recipe_with_a_dspark_head_serves_chat_and_reports_its_drafts(tmp_path):
    main, head = PAIRS["dspark-qwen35"].write(tmp_path)
    sections = {"speculative_config": {"draft_model": str(head), "schedule": "fixed"}}
    options = {"batch_invariant": True}
    with serve_model(tmp_path / "home", main, options=options, sections=sections) as server:

        def chat(spec_type):
            return server.openai().chat.completions.create(
                model="default",
                messages=[{"role": "user", "content": "Go on: ba be bi bo"}],
                max_tokens=80,
                temperature=0,
                extra_body={"speculative_config": {"spec_type": spec_type}},
            )

        drafted, plain = chat("draft-dspark"), chat("none")
        counted = server.metric(
            "foredraft_spec_decode_num_accepted_tokens_total", drafter="draft-dspark"
        )
    assert drafted.choices[0].message.content == plain.choices[0].message.content
    assert counted == drafted.speculation["accepted_tokens"] > 0


def test_an_untested_recipes_head_that_does_not_fit_is_only_a_note(tmp_path):
    main = write_tiny_model(tmp_path, "gemma3")
    head = eagle3_head().write(tmp_path / "head.gguf")
    sections = {"speculative_config": {"draft_model": str(head)}, "labels": ["untested"]}
    with serve_model(tmp_path / "home", main, sections=sections) as server:
        (model,) = [m for m in server.http.get("/v1/stats").json()["models"] if m["info"]]
    assert model["info"]["drafters"] == ["suffix", "learned"]
    assert "head.gguf is not used" in " ".join(model["info"]["degraded"])
