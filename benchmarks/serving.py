"""Has a model answer the prompts of `train-heads`, and keeps what it has learned at each mark."""

import shutil

from step_by_step import load

from foredraft.contracts.events import Delta
from foredraft.contracts.recipe import SamplingConfig
from foredraft.contracts.requests import GenerationRequest
from foredraft.training.prompts import load_conversations

TEMPERATURES = (0, 0.8)
ANSWER_TOKENS, IDLE_EVERY = 256, 2000
# Learned files may take half of it.
DISK_MB = 400


def serve(arguments, prompter):
    at_once = arguments.served_at_once
    live, served, conversations = arguments.folder / "live", 0, enumerate(load_conversations())
    shutil.rmtree(live, ignore_errors=True)
    for mark in sorted(filter(None, arguments.marks)):
        options = {"parallel": at_once, "threads": arguments.threads, "cache_disk_mb": DISK_MB}
        engine = load(arguments, "auto", cache_folder=live, **options)
        while served < mark:
            while (stats := engine.stats()).running + stats.waiting < at_once:
                number, conversation = next(conversations)
                sampling = SamplingConfig(temperature=TEMPERATURES[number % 2], seed=number)
                prompt = tuple(prompter.prompt(conversation).tokens)
                engine.submit(GenerationRequest(str(number), prompt, sampling, None, ANSWER_TOKENS))
            before = served
            served += sum(len(e.tokens) for e in engine.step() if isinstance(e, Delta))
            if served // IDLE_EVERY > before // IDLE_EVERY or served >= mark:
                while engine.work_while_idle():
                    pass
        engine.close()
        shutil.copytree(live, arguments.folder / str(mark), dirs_exist_ok=True)
        print(f"Served {served} tokens", flush=True)
