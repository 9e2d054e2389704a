"""The real engine, with one change: a request's grammar holds its reasoning too."""

from dataclasses import replace

from foredraft.loading.engine import load_engine


def load(spec):
    engine = load_engine(spec)
    sequences = engine.input.sequences

    def held(request):
        if request.grammar:
            request = replace(request, grammar=replace(request.grammar, starts_after=None))
        return sequences(request)

    engine.input.sequences = held
    return engine
