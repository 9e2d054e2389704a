"""A key's learned file, on a real server that is restarted."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from foredraft.speculation.drafters.learned.learner import CAPACITY
from tests.support.server import serve_model, wait_until

pytestmark = pytest.mark.slow


def answer(server, key, tokens=24, seed=0, **fields):
    body = {"prompt": "Once upon a time", "max_tokens": tokens, "seed": seed, "ignore_eos": True}
    body |= fields
    headers = {"Authorization": f"Bearer {key}"}
    reply = server.http.post("/v1/completions", json={"model": "small", **body}, headers=headers)
    return reply.raise_for_status().json()["choices"][0]["text"]


def notes(server):
    (model,) = server.http.get("/v1/stats").json()["models"]
    return " ".join(model["info"]["degraded"])


@pytest.fixture(scope="module")
def taught(small_model, tmp_path_factory):
    """A stopped server, the path and bytes of a full file of key a, and that key's answer."""
    home = tmp_path_factory.mktemp("home")
    server = serve_model(home, small_model, api_key="a,b")
    server.api_key = "a"
    with server:
        expected = answer(server, "a")
        # A drafter that is measured not to pay collects too few samples for a file to be saved.
        always = {"spec_type": "learned", "schedule": "fixed", "draft_max": 1}
        for seed in range(4):
            answer(server, "a", 500, seed, speculative_config=always)
    (path,) = home.glob("**/learned/*.npz")
    arrays = dict(np.load(path))
    for name in ("contexts", "labels", "shares", "probed", "parents"):
        arrays[name] = np.resize(arrays[name], (CAPACITY, *arrays[name].shape[1:]))
    np.savez(path, **arrays)
    return server, path, path.read_bytes(), expected


@pytest.mark.parametrize("place", [None, 40, 30 << 20])
def test_a_flipped_bit_in_a_full_file_is_a_note_and_fails_no_request(taught, place):
    server, path, whole, expected = taught
    assert len(whole) > 50 << 20
    damaged = bytearray(whole)
    if place:
        damaged[place] ^= 1
    path.write_bytes(damaged)
    with server, ThreadPoolExecutor() as pool:
        processes = server.model_processes()
        assert list(pool.map(answer, [server] * 4, "abab")) == [expected] * 4
        if place:
            wait_until(lambda: answer(server, "a") == expected and str(path) in notes(server))
        else:
            assert str(path) not in notes(server)
        assert server.model_processes() == processes


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a file whose reading blocks")
def test_no_request_waits_for_a_file_that_is_slow_to_read(taught):
    server, path, _, expected = taught
    with server:
        path.unlink()
        os.mkfifo(path)
        assert [answer(server, key) for key in "ab"] == [expected] * 2
        assert str(path) not in notes(server)
        path.open("wb").close()
        wait_until(lambda: answer(server, "a") and str(path) in notes(server))
        path.unlink()
