"""The processors, drafters and schedules that speculation must not tell apart."""

from dataclasses import dataclass
from itertools import product

from foredraft.contracts.recipe import SamplingConfig, SpeculativeConfig
from foredraft.contracts.requests import GenerationRequest, Grammar, Guidance
from tests.support.scripted_model import generate

OFF = SpeculativeConfig(spec_type="none")
DRAFTERS = (
    *("suffix", "draft-simple", "auto"),
    *("ngram-simple", "ngram-mod", "ngram-map-k", "ngram-map-k4v"),
)
SPECULATIONS = [
    SpeculativeConfig(
        spec_type=drafter, schedule=schedule, draft_max=6, ngram_size_n=2, ngram_size_m=3
    )
    for schedule, drafter in product(("measured", "heuristic", "fixed"), DRAFTERS)
]

_SAMPLING = {
    "watermark": {"watermark": {"keys": range(8), "ngram_len": 4}},
    "dry": {"dry_multiplier": 1.5, "dry_allowed_length": 3},
    "mirostat-1": {"mirostat": 1, "mirostat_tau": 0.5},
    "mirostat-2": {"mirostat": 2, "mirostat_tau": 0.5},
    "penalties": {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repeat_penalty": 1.3},
    "typical": {"typical_p": 0.3, "top_k": 3},
    "xtc": {"xtc_probability": 0.3},
    "top-n-sigma": {"top_n_sigma": 0.1},
    "dynatemp": {"dynatemp_range": 2, "dynatemp_exponent": 0.3},
    "ordered": {"samplers": "kdeta", "top_k": 3, "dry_multiplier": 1.5, "adaptive_target": 0.6},
    "plug-in": {"processors": [{"name": "rotating-ban", "options": {"period": 3}}]},
}
# Mirostat and top-n-sigma always keep the likeliest token, so they cannot change a greedy one.
CASES = [
    (processor, temperature)
    for processor in (*_SAMPLING, "guidance", "grammar", "logit-bias")
    for temperature in (0, 1)
    if temperature or not processor.startswith(("mirostat", "top-n-sigma"))
]


@dataclass(frozen=True)
class Scene:
    """What a model needs for each processor to matter to it."""

    prompt: tuple
    negative_prompt: tuple
    lark: str
    logit_bias: dict
    max_tokens: int

    def request(self, processor, temperature, speculation):
        fields = {
            "guidance": {"guidance": Guidance(2.0, self.negative_prompt)},
            "grammar": {"grammar": Grammar("lark", self.lark, "grammar")},
            "logit-bias": {"logit_bias": self.logit_bias},
        }
        return GenerationRequest(
            f"{processor} {temperature} {speculation}",
            self.prompt,
            SamplingConfig(temperature=temperature, seed=5, **_SAMPLING.get(processor, {})),
            speculation,
            max_tokens=self.max_tokens,
            ignore_eos=True,
            top_logprobs=0,
            use_history=False,
            **fields.get(processor, {}),
        )


def observed(engine, request, processor_calls):
    """The outcome, and all that must not depend on speculation."""
    processor_calls.clear()
    outcome = generate(engine, request)
    assert outcome.error is None
    return outcome, ([(token.id, token.logprobs) for token in outcome.tokens], [*processor_calls])


def accepted_and_rejected(stats):
    return 0 < stats.accepted_tokens < stats.draft_tokens
