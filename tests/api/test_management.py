import json
import os
import resource
import threading

import httpx
import psutil
import pytest

from foredraft.catalog.files.gguf_facts import facts_of
from foredraft.contracts.gguf_header import HEAD_ARCHITECTURES, read_header
from foredraft.workers.preflight import check_draft
from tests.catalog.mock_hub import MockHub
from tests.support.server import PUPPET_ENGINE, serve_model, write_recipe
from tests.support.tiny_heads import add_mtp
from tests.support.tiny_models import tiny_model
from tests.webui.ggufs import with_other_token, write_gguf


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    tiny = write_gguf(tmp_path_factory.mktemp("hub") / "tiny.gguf", "llama").read_bytes()
    with MockHub() as hub:
        hub.repos = {f"org/{name}-GGUF": {"m-Q4_0.gguf": tiny} for name in "abc"}
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.resume.set()
        hub.shutdown()


@pytest.fixture(scope="module")
def server(tmp_path_factory, small_model, hub):
    home = tmp_path_factory.mktemp("management")
    (home / "models").mkdir()
    (home / "models" / "twin.gguf").symlink_to(small_model)
    for name in ("second", "third"):
        write_recipe(home / "recipes", name, small_model)
    secret = {"sampling": {"top_k": 7, "watermark": {"keys": [987654321]}}, "description": "Mine"}
    online = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
    with serve_model(
        home, small_model, sections=secret, engine=PUPPET_ENGINE, api_key="k", env=online
    ) as server:
        yield server


def post(server, route, status=200, **body):
    response = server.http.post(f"/v1/{route}", json=body)
    assert response.status_code == status, response.text
    return response.json() if status == 200 else response.json()["error"]["message"]


def models(server):
    return {each["model_name"]: each for each in server.http.get("/v1/stats").json()["models"]}


def recipes(server):
    return {each["model_name"]: each for each in server.http.get("/v1/recipes").json()["data"]}


def saved(server, name="small"):
    return json.loads((server.home / "recipes" / f"{name}.json").read_text())


def say(server, model="small"):
    reply = post(server, "completions", model=model, prompt="<<Hello there>>")
    return reply["choices"][0]["text"]


def named_events(response):
    lines = [line.partition(": ")[2] for line in response.iter_lines() if line[:1] in ("e", "d")]
    return list(zip(lines[::2], map(json.loads, lines[1::2]), strict=True))


@pytest.mark.parametrize(
    "route",
    [
        "GET stats",
        "GET recipes",
        "GET checkpoints",
        "POST load",
        "POST pull",
        "POST unload",
        "POST delete",
        "POST plan",
    ],
)
def test_management_needs_the_key(server, route):
    method, path = route.split()
    assert httpx.request(method, f"{server.url}/v1/{path}", trust_env=False).status_code == 401


def test_stats_carry_the_last_request_and_each_models_engine(server):
    say(server)
    stats = server.http.get("/v1/stats", params={"recent": 1}).json()
    assert (stats["output_tokens"], stats["default_model"]) == (2, "small")
    assert [each["timings"]["predicted_n"] for each in stats["recent"]] == [2]
    small = models(server)["small"]
    assert (small["state"], small["info"]["kernels"]) == ("ready", "stock")
    assert {"cost_curve", "steps", "outside_seconds"} <= small["load"].keys()
    assert server.http.get("/v1/stats", params={"recent": 0}).json()["recent"] == []


def test_a_load_past_the_limit_unloads_the_least_recently_used(server):
    assert post(server, "load", model_name="second")["message"] == "Loaded model: second"
    say(server)
    post(server, "load", model_name="third")
    states = {name: each["state"] for name, each in models(server).items()}
    assert states == {"small": "ready", "second": "unloaded", "third": "ready"}
    assert post(server, "unload", model_name="third")["unloaded"] == ["third"]
    assert post(server, "unload", model_name="third")["unloaded"] == []
    assert "does not exist" in post(server, "unload", 404, model_name="nobody")


def test_load_options_are_saved_only_when_asked(server):
    loaded = post(server, "load", model_name="second", ctx_size=512)
    assert loaded["model"]["info"]["context_size"] == 512
    assert saved(server, "second")["recipe_options"]["ctx_size"] == 1024
    post(server, "load", model_name="second", ctx_size=512, save_options=True)
    assert saved(server, "second")["recipe_options"] == {"ctx_size": 512, "threads": 1}
    assert models(server)["second"]["pid"] == loaded["model"]["pid"]


def test_a_gguf_in_the_folders_loads_by_path_and_keeps_its_id(server):
    post(server, "load", model_name=str(server.home / "models" / "twin.gguf"), ctx_size=256)
    assert "twin" in server.http.post("/v1/unload").json()["unloaded"]
    assert server.model_processes() == []
    assert say(server, "twin") == "Hello there"


def test_saving_reloads_and_keeps_what_was_not_named(server):
    say(server)
    before = saved(server)
    post(server, "recipes", model_name="default", speculative_config={"spec_type": "none"})
    assert saved(server) == before | {"speculative_config": {"spec_type": "none"}}
    assert models(server)["small"]["speculative_config"]["spec_type"] == "none"


def test_settings_that_fail_to_load_leave_the_old_ones_serving(server):
    say(server)
    before = saved(server)
    assert "refuses" in post(server, "recipes", 422, model_name="small", labels=["refuse"])
    assert saved(server) == before
    assert say(server) == "Hello there"


def test_an_unloaded_model_is_tried_before_its_settings_are_saved(server):
    post(server, "unload", model_name="third")
    before, loaded = saved(server, "third"), len(server.model_processes())
    assert "refuses" in post(server, "recipes", 422, model_name="third", labels=["refuse"])
    assert saved(server, "third") == before
    post(server, "recipes", model_name="third", labels=["fine"])
    assert saved(server, "third") == before | {"labels": ["fine"]}
    assert len(server.model_processes()) == loaded


def test_sampling_and_draft_bounds_change_without_a_reload(server):
    say(server)
    pid = models(server)["small"]["pid"]
    changes = {"sampling": {"temperature": 0.25}, "speculative_config": {"draft_max": 6}}
    card = post(server, "recipes", model_name="small", **changes)["recipe"]
    assert {"temperature", "top_k"} <= set(card["explicit"]["sampling"])
    assert "top_p" not in card["explicit"]["sampling"]
    described = post(server, "completions", model="small", prompt="[describe]", max_tokens=900)
    assert json.loads(described["choices"][0]["text"])["sampling"]["temperature"] == 0.25
    small = models(server)["small"]
    assert (small["pid"], small["speculative_config"]["draft_max"]) == (pid, 6)


def test_delete_unloads_and_removes_the_recipe_but_no_file_of_the_users(server):
    file = server.home / "models" / "twin.gguf"
    recipe = write_recipe(server.home / "recipes", "doomed", file)
    say(server, "doomed")
    foreseen = post(server, "delete", model_name="doomed", dry_run=True)
    assert foreseen["deleted"] == [str(recipe)]
    assert (recipe.exists(), models(server)["doomed"]["state"]) == (True, "ready")
    done = post(server, "delete", model_name="doomed")
    assert done == foreseen | {"message": "Deleted model: doomed"}
    assert (recipe.exists(), file.exists()) == (False, True)
    assert "doomed" not in models(server) | recipes(server)
    assert "does not exist" in post(server, "delete", 404, model_name="doomed")


def test_a_model_that_is_not_downloaded_has_no_plan(server):
    assert "must be on disk" in post(server, "plan", 404, model_name="smollm2-1.7b")


def test_a_draft_is_weighed_against_the_experts_that_a_token_reads(tmp_path):
    sparse = tiny_model("qwen3moe").write(tmp_path / "sparse.gguf")
    header = read_header(sparse)
    share = header.setting("expert_used_count") / header.setting("expert_count")
    read = sum(t.size * (share if "_exps" in n else 1) for n, t in header.tensors.items())
    assert share < 1
    assert facts_of(sparse).active_bytes == pytest.approx(read, abs=1)
    assert "100% as many weights" in check_draft(sparse, sparse).warning


def test_mtp_layers_alone_are_a_head_and_with_their_model_a_model(tmp_path):
    whole = add_mtp(tiny_model("qwen35")).write(tmp_path / "whole.gguf")
    alone = add_mtp(tiny_model("qwen35"), alone=True).write(tmp_path / "alone.gguf")
    assert [facts_of(whole).kind, facts_of(alone).kind] == ["model", "head"]


def test_saving_a_bundled_recipe_writes_the_users_own(server):
    assert recipes(server)["smollm2-1.7b"]["origin"] == "bundled"
    card = post(server, "recipes", model_name="smollm2-1.7b", speculative_config={"draft_max": 4})
    assert (card["recipe"]["origin"], card["recipe"]["downloaded"]) == ("user", False)
    (server.home / "recipes" / "smollm2-1.7b.json").unlink()
    assert recipes(server)["smollm2-1.7b"]["speculative_config"]["draft_max"] == 32


def test_a_bad_setting_is_named(server):
    changes = {"speculative_config": {"draft_maxx": 3}}
    assert "draft_max" in post(server, "recipes", 400, model_name="small", **changes)


@pytest.mark.parametrize("route", ["recipes", "load", "pull", "plan"])
@pytest.mark.parametrize(
    "changes",
    [
        {"model_name": "a\0b", "checkpoint": "org/a-GGUF"},
        {"model_name": "x" * 600},
        {"recipe_options": 5, "speculative_config": {"draft_max": 1}},
        {"recipe_options": {"llamacpp_args": "'open"}},
        {"recipe_options": {"chat_template": "{{ 1 }}"}},
        {"recipe_options": {"rpc_servers": ["127.0.0.1:1"]}},
        {"recipe_options": {"llamacpp_args": "--rpc 127.0.0.1:1"}},
        {"speculative_config": []},
        {"speculative_config": {"draft_model": 7}},
        {"speculative_config": {"spec_type": {"a": 1}}},
        {"sampling": {"temperature": "hot"}},
    ],
)
def test_a_malformed_change_is_the_clients_fault_and_writes_nothing(server, route, changes):
    def files():
        return {path: path.read_text() for path in (server.home / "recipes").iterdir()}

    before = files()
    response = server.http.post(f"/v1/{route}", json={"model_name": "third", **changes})
    assert response.status_code in (400, 404), response.text
    assert files() == before


def test_the_listing_shows_broken_files_and_no_watermark_key(server):
    (server.home / "recipes" / "broken.json").write_text("{")
    listing = server.http.get("/v1/recipes")
    assert [each["path"] for each in listing.json()["broken"]] == [
        str(server.home / "recipes" / "broken.json")
    ]
    assert "987654321" not in listing.text + server.http.get("/v1/recipes/small").text


def test_drafts_are_checked_by_the_engines_rule(server, small_model):
    folder = server.home / "models"
    with_other_token(small_model, folder / "stranger.gguf")
    write_gguf(folder / "head.gguf", "eagle3")
    (folder / "text.gguf").write_text("not a model")

    def check(draft):
        return post(server, "checkpoints/check_draft", model_name="small", draft_model=str(draft))

    names = ("twin", "head", "stranger", "text")
    verdicts = [check(folder / f"{name}.gguf")["verdict"] for name in names]
    assert verdicts == ["compatible", "head", "incompatible", "incompatible"]
    assert check("org/absent:Q4_0")["verdict"] == "not_downloaded"
    on_disk = {each["file"] for each in server.http.get("/v1/checkpoints").json()["data"]}
    assert {f"{name}.gguf" for name in names} <= on_disk

    before = saved(server, "third")
    absent = {"draft_model": "org/absent:Q4_0"}
    assert "org/absent" in post(
        server, "recipes", 502, model_name="third", speculative_config=absent
    )
    unfit = {"draft_model": str(folder / "stranger.gguf")}
    refusal = post(server, "recipes", 400, model_name="third", speculative_config=unfit)
    assert "' function' in the target" in refusal
    assert saved(server, "third") == before


@pytest.mark.parametrize("architecture", HEAD_ARCHITECTURES)
def test_no_head_that_the_engine_loads_is_refused(small_model, tmp_path, architecture):
    head = write_gguf(tmp_path / "head.gguf", architecture)
    assert check_draft(small_model, head).verdict == "head"


def test_paths_outside_the_model_folders_are_refused(server, tmp_path):
    outside = write_gguf(tmp_path / "outside.gguf", "llama")
    for path in (str(outside), f"{server.home}/models/../../{tmp_path.name}/outside.gguf"):
        attempts = [
            ("load", {"model_name": path}),
            ("load", {"model_name": "small", "llamacpp_args": f"--model-draft {path}"}),
            ("pull", {"checkpoint": path}),
            ("pull", {"model_name": "new", "checkpoint": path}),
            ("recipes", {"model_name": "small", "speculative_config": {"draft_model": path}}),
            ("checkpoints/check_draft", {"model_name": "small", "draft_model": path}),
            ("plan", {"model_name": path}),
            ("recipes", {"model_name": "small", "checkpoints": {"mmproj": path}}),
            ("recipes", {"model_name": "small", "recipe_options": {"lora": [{"path": path}]}}),
            ("load", {"model_name": "small", "lora": [{"path": path}]}),
            ("load", {"model_name": "small", "llamacpp_args": f"--lora {path}"}),
            ("load", {"model_name": "small", "llamacpp_args": f"--mmproj {path}"}),
        ]
        for route, body in attempts:
            assert "model folders" in post(server, route, 400, **body)


def test_a_streamed_pull_reports_progress_and_saves_a_recipe(server):
    body = {"model_name": "user.a", "checkpoint": "org/a-GGUF:Q4_0", "recipe": "llamacpp"}
    with server.http.stream("POST", "/v1/pull", json=body | {"stream": True}) as response:
        *progress, last = named_events(response)
    assert {name for name, _ in progress} == {"progress"}
    assert progress[-1][1]["bytes_downloaded"] == progress[-1][1]["bytes_total"] > 0
    assert (last[0], last[1]["percent"]) == ("complete", 100)
    assert recipes(server)["user.a"]["downloaded"]
    assert post(server, "pull", **body)["status"] == "success"
    assert "already means" in post(server, "pull", 400, **body | {"checkpoint": "org/b-GGUF"})


def test_a_failed_pull_says_why_and_saves_nothing(server):
    body = {"model_name": "org/absent:Q4_0", "stream": True}
    with server.http.stream("POST", "/v1/pull", json=body) as response:
        [(name, data)] = named_events(response)
    assert name == "error"
    assert "org/absent" in data["error"]
    assert "org/absent:Q4_0" not in recipes(server)


def test_a_file_whose_name_is_no_text_is_reported_and_spoils_no_listing(server):
    file = write_gguf(server.home / "models" / os.fsdecode(b"caf\xe9.gguf"), "llama")
    assert "udce9.gguf" in server.http.get("/v1/recipes").text
    assert server.http.get("/v1/checkpoints").status_code == 200
    file.unlink()


def test_a_shortage_of_file_descriptors_is_a_503_and_passes(server):
    assert say(server) == "Hello there"
    post(server, "unload", model_name="small")
    process = psutil.Process(server.process.pid)
    limits = process.rlimit(resource.RLIMIT_NOFILE)
    process.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        assert "Too many open files" in post(server, "completions", 503, prompt="a")
    finally:
        process.rlimit(resource.RLIMIT_NOFILE, limits)
    assert say(server) == "Hello there"
