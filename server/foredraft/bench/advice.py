"""What a run's figures say about a model's settings on this machine.

A setting is advised only where the whole 95% interval of a paired ratio is on its side.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from foredraft.bench.estimates import Estimate
from foredraft.bench.live import Settings, Turn
from foredraft.bench.reply import Reply
from foredraft.bench.results import speed_ratio
from foredraft.bench.served import ServedModel
from foredraft.bench.targets import LEARNED, Target
from foredraft.catalog.overrides import override_speculation
from foredraft.contracts.errors import InvalidRequestError
from foredraft.contracts.recipe import MODEL_SPEC_TYPES, SpeculativeConfig

_SECTION = "speculative_config"


@dataclass(frozen=True)
class Advice:
    model: str
    text: str
    # The keys to lay over the recipe's.
    recipe: Mapping[str, Any] = field(default_factory=dict)
    # What to run next, or the options to run it with.
    command: str = ""


def advise(
    turns: Sequence[Turn], models: Sequence[ServedModel], settings: Settings
) -> list[Advice]:
    advice = (each for model in models for each in _Adviser(turns, model).advice(settings))
    return [replace(a, text=f"{a.model}: {a.text}") if len(models) > 1 else a for a in advice]


def _is_faster(ratio: Estimate | None) -> bool:
    return bool(ratio and ratio.low and ratio.low > 1)


def _is_slower(ratio: Estimate | None) -> bool:
    return bool(ratio and ratio.high and ratio.high < 1)


def _figure(ratio: Estimate) -> str:
    interval = f" ({ratio.low:.2f}-{ratio.high:.2f})" if ratio.low and ratio.high else ""
    return f"{ratio.value:.2f}{interval}"


def _normal(config: SpeculativeConfig) -> SpeculativeConfig:
    return config.model_copy(update={"spec_type": tuple(sorted(config.spec_types))})


class _Adviser:
    def __init__(self, turns: Sequence[Turn], model: ServedModel) -> None:
        self._turns, self._stats = turns, model.stats
        answered = [target for target in model.targets if self._replies(target.label)]
        self._learning = next((t for t in answered if t.label.endswith(LEARNED)), None)
        self._configs: dict[str, SpeculativeConfig] = {}
        self._given: dict[str, Any] = {}
        for target in answered:
            if target is not self._learning and (config := self._config_of(target)):
                self._configs[target.label] = config
                self._given[target.label] = target.fields.get(_SECTION)
        recipe = _normal(model.stats.speculative_config)
        self._current = next((n for n, c in self._configs.items() if c == recipe), None)
        self._plain = next((n for n, c in self._configs.items() if "none" in c.spec_types), None)
        drafting = [label for label in self._configs if label != self._plain]
        # The target that stands for speculation.
        self._drafting = self._current if self._current in drafting else next(iter(drafting), None)

    def _config_of(self, target: Target) -> SpeculativeConfig | None:
        try:
            recipe = self._stats.speculative_config
            return _normal(override_speculation(recipe, target.fields.get(_SECTION)))
        except InvalidRequestError:
            # A server of another version took what this one would not.
            return None

    def advice(self, settings: Settings) -> Iterator[Advice]:
        if settings.rate or settings.concurrency > 1:
            yield self._say(
                "Under load, go by total tok/s, which has no interval. For advice on settings, "
                "run one request at a time."
            )
        else:
            yield from self._gain()
            yield from self._choice()
            yield from self._weights()
            yield from self._learned()
        yield from self._row_cost()
        yield from self._same_text()
        info = self._stats.info
        if info.kernels_reason and info.device == "CPU":
            yield self._say(f"llama.cpp's own CPU kernels ran: {info.kernels_reason}.")
        for note in info.degraded:
            yield self._say(f"The server ran worse than its recipe asks. {note}")

    def _say(self, text: str, recipe: Mapping[str, Any] | None = None, run: str = "") -> Advice:
        return Advice(self._stats.model_name, text, recipe or {}, run)

    def _replies(self, label: str) -> list[Reply]:
        samples = (sample for turn in self._turns if turn.label == label for sample in turn.samples)
        return [sample.reply for sample in samples if sample.reply]

    def _compared(self, label: str, reference: str) -> str | None:
        """A sentence on the whole run, and one on the workloads."""
        if (ratio := speed_ratio(self._turns, label, reference)) is None:
            return None
        text = f"{label} decoded {_figure(ratio)} times as fast as {reference}"
        if ratio.low is None:
            return f"{text}, on one prompt, which cannot show how much of that is noise."
        is_clear = _is_faster(ratio) or _is_slower(ratio)
        text += "." if is_clear else ", which this run cannot tell from no change."
        by_verdict: dict[str, list[str]] = {"Faster": [], "Slower": [], "No clear change": []}
        workloads = dict.fromkeys(turn.workload for turn in self._turns)
        for workload in workloads if len(workloads) > 1 else ():
            own = speed_ratio([t for t in self._turns if t.workload == workload], label, reference)
            if own and own.low:
                verdict = "Slower" if _is_slower(own) else "No clear change"
                by_verdict["Faster" if _is_faster(own) else verdict].append(workload)
        lists = (f" {verdict} on {', '.join(on)}." for verdict, on in by_verdict.items() if on)
        return text + "".join(lists)

    def _gain(self) -> Iterator[Advice]:
        if self._drafting and self._plain and (text := self._compared(self._drafting, self._plain)):
            yield self._say(text)

    def _choice(self) -> Iterator[Advice]:
        """Against the recipe's own settings, or else the first that were run."""
        reference = self._current or next(iter(self._configs), "")
        others = {
            label: ratio
            for label in self._configs
            if label != reference and (ratio := speed_ratio(self._turns, label, reference))
        }
        if better := {label: ratio for label, ratio in others.items() if _is_faster(ratio)}:
            best = max(better, key=lambda label: better[label].value)
            text = f"{best} beat {reference}, by {_figure(better[best])}."
            if len(others) > 1:
                text += f" The best of {len(others)} can be lucky, so run these two again."
            if not self._current:
                text += " The recipe's own settings were not run."
            given = self._given[best]
            yield self._say(f"{text} To use it, set in the recipe:", {_SECTION: given})
        elif others and self._current and all(map(_is_slower, others.values())):
            yield self._say(f"Keep the recipe's settings: {reference} beat {', '.join(others)}.")
        elif others:
            yield self._say(
                "Change nothing on this run's evidence: no other setting was clearly faster than "
                f"{reference}. More prompts, of the kind that you send, narrow the intervals."
            )

    def _weights(self) -> Iterator[Advice]:
        """A draft model or head takes memory, so it should earn its place."""
        if not self._drafting:
            return
        replies, drafters = self._replies(self._drafting), self._stats.info.drafters
        tokens = sum(reply.completion_tokens for reply in replies)
        seconds = sum(reply.decode_seconds for reply in replies)
        for name in (name for name in drafters if name in MODEL_SPEC_TYPES and tokens and seconds):
            runs = {label for label, c in self._configs.items() if {name, "auto"} & {*c.spec_types}}
            if self._drafting not in runs:
                continue
            by_drafter = (reply.speculation.by_drafter for reply in replies if reply.speculation)
            records = [each[name] for each in by_drafter if name in each]
            supplied = sum(record.accepted_tokens for record in records) / tokens
            cost = sum(record.overhead_ms for record in records) / 1000 / seconds
            text = f"{name} supplied {supplied:.0%} of the tokens, for {cost:.0%} of the time."
            without = "+".join(other for other in drafters if other != name)
            if not without or self._configs.keys() - runs - {self._plain}:
                yield self._say(text)
            else:
                text += " To see whether it is worth its memory, run again with:"
                yield self._say(text, run=f"--config auto --config {without}")

    def _learned(self) -> Iterator[Advice]:
        drafters = self._stats.info.drafters
        if self._learning is None:
            if "learned" in drafters and self._drafting:
                yield self._say(
                    "In use the learned drafter learns from your requests, so new text may be "
                    "faster than it was here. To measure that, run again with:",
                    run="--learn 20000",
                )
            return
        label = self._learning.label
        base = label.removesuffix(LEARNED)
        if not (text := self._compared(label, base)):
            return
        ratio = speed_ratio(self._turns, label, base)
        if _is_faster(ratio):
            text += " A server learns this from its requests. To have it from the first one:"
            yield self._say(text, run="foredraft train-heads MODEL")
        elif _is_slower(ratio) and "learned" in drafters:
            others = [name for name in drafters if name != "learned"] or "none"
            text += " To turn the learned drafter off, set in the recipe:"
            yield self._say(text, {_SECTION: {"spec_type": others}})
        else:
            yield self._say(text)

    def _row_cost(self) -> Iterator[Advice]:
        seconds = dict(self._stats.load.cost_curve)
        if self._drafting and seconds.get(1) and (extra := seconds.get(2, 0) / seconds[1] - 1) > 0:
            yield self._say(
                f"A pass takes {1000 * seconds[1]:.1f} ms here, and {extra:.0%} more with one "
                "draft token. That is how often such a token must be right to pay."
            )

    def _same_text(self) -> Iterator[Advice]:
        info = self._stats.info
        if not (self._plain and self._drafting) or info.batch_invariant or info.device != "CPU":
            return
        plain, drafted = (
            {
                (sample.prompt.name, sample.repeat): sample.reply.text
                for turn in self._turns
                for sample in turn.samples
                if turn.label == label and sample.reply
            }
            for label in (self._plain, self._drafting)
        )
        both = plain.keys() & drafted.keys()
        if differing := sum(plain[key] != drafted[key] for key in both):
            yield self._say(
                f"{differing} of {len(both)} answers differed from {self._plain}'s, since a wider "
                "pass rounds differently. For equal texts, set in the recipe:",
                {"recipe_options": {"batch_invariant": True}},
            )
