"""Drives a pool directly, on an event loop of its own."""

import asyncio
import functools
import itertools
import time

import psutil
import uvloop

from foredraft.contracts.events import Delta
from foredraft.contracts.requests import GenerationRequest
from foredraft.workers.generation import OutputQueue
from foredraft.workers.stats import OPERATOR
from tests.support.server import PATIENCE

_IDS = map(str, itertools.count())


def on_a_loop(test):
    """Runs an async test, closes its pools, and checks that they leave no process behind."""

    @functools.wraps(test)
    def run(**fixtures):
        async def main():
            before = psutil.Process().children()
            try:
                await asyncio.wait_for(test(**fixtures), PATIENCE)
            finally:
                await asyncio.gather(*(pool.close() for pool in fixtures["new_pool"].made))
            assert set(psutil.Process().children()) <= set(before)

        uvloop.run(main())

    return run


async def ask(pool, name, text, caller=OPERATOR, **fields):
    model, outputs = await pool.open(name), OutputQueue()
    request = GenerationRequest(next(_IDS), tuple(model.vocabulary.encode(text)), **fields)
    return pool.generate(
        model, request, outputs, caller, streamed=True, arrived=time.monotonic()
    ), outputs


async def answer(asked):
    generation, outputs = asked
    text = ""
    while isinstance(event := await outputs.get(), Delta):
        text += event.text
    if generation.error:
        raise generation.error
    return text


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def states(pool):
    return {status.name: status.state for status in pool.statuses()}
