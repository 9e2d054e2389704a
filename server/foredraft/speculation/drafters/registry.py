"""Every drafter: when it runs, and how it is made."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from foredraft.contracts.gguf_header import ASSISTANT, GgufHeader
from foredraft.contracts.vocabulary import Vocabulary
from foredraft.speculation.drafter import Drafter
from foredraft.speculation.drafters.grammar import GrammarDrafter
from foredraft.speculation.drafters.learned.drafter import LearnedDrafter
from foredraft.speculation.drafters.learned.store import Learners, Source
from foredraft.speculation.drafters.lookup.ngram import (
    NgramMapDrafter,
    NgramMapValuesDrafter,
    NgramModDrafter,
    NgramSimpleDrafter,
)
from foredraft.speculation.drafters.lookup.suffix import SuffixDrafter


@dataclass(frozen=True)
class Weights:
    # "module:class" of its `WeightsLoader`. It is a name, since loading lies above.
    loader: str
    # Whether a GGUF can be this drafter's file.
    recognizes: Callable[[GgufHeader], bool]
    # Whether the target's own file may hold them.
    in_main_file: bool = False


@dataclass(frozen=True)
class Target:
    """What a drafter without weights is told of the model."""

    vocabulary: Vocabulary | None
    source: Source

    @property
    def pieces(self) -> Sequence[bytes]:
        return self.vocabulary.pieces if self.vocabulary else ()


@dataclass(frozen=True)
class DrafterSpec:
    name: str
    # A drafter that needs no weights is at hand for every model.
    source: Callable[[Target], Drafter] | Weights
    in_auto: bool = True
    # It has no `spec_type`, and runs beside any other drafter when the request has a grammar.
    follows_grammar: bool = False

    def runs(self, spec_types: Collection[str], *, grammar: bool) -> bool:
        if self.follows_grammar:
            return grammar and bool(spec_types)
        return self.name in spec_types or (self.in_auto and "auto" in spec_types)


_LOADERS = "foredraft.loading.drafters"
_HEADS = f"{_LOADERS}.heads"


def _block_head(*variants: str) -> Weights:
    return Weights(f"{_HEADS}:DflashLoader", lambda file: file.dflash_variant in variants)


# Cheap ones first, which is the order in which they run. A file that two of them recognize goes
# to the first, unless the recipe names only the other.
_SPECS = (
    DrafterSpec("grammar", lambda _: GrammarDrafter(), follows_grammar=True),
    DrafterSpec("suffix", lambda target: SuffixDrafter(target.vocabulary)),
    DrafterSpec("ngram-simple", lambda _: NgramSimpleDrafter(), in_auto=False),
    DrafterSpec("ngram-map-k", lambda _: NgramMapDrafter(), in_auto=False),
    DrafterSpec("ngram-map-k4v", lambda _: NgramMapValuesDrafter(), in_auto=False),
    DrafterSpec("ngram-mod", lambda _: NgramModDrafter(), in_auto=False),
    DrafterSpec("learned", lambda target: LearnedDrafter(Learners(target.source), target.pieces)),
    DrafterSpec(
        "draft-simple",
        Weights(f"{_LOADERS}.draft_model:DraftModelLoader", lambda file: not file.is_head),
    ),
    DrafterSpec(
        "draft-mtp",
        Weights(
            f"{_HEADS}:MtpLoader",
            lambda file: file.architecture == ASSISTANT or file.has_mtp_layers,
            in_main_file=True,
        ),
    ),
    DrafterSpec(
        "draft-eagle3",
        Weights(f"{_HEADS}:Eagle3Loader", lambda file: file.architecture == "eagle3"),
    ),
    DrafterSpec("draft-dflash2", _block_head("dflash2")),
    DrafterSpec("draft-lilicorr", _block_head("lilicorr")),
    # Recipes for llama-server and Lemonade give this name to the two above as well.
    DrafterSpec("draft-dflash", _block_head("dflash", "dflash2", "lilicorr")),
    DrafterSpec("draft-dspark", _block_head("dspark")),
    DrafterSpec(
        "draft-medusa",
        Weights(f"{_HEADS}:MedusaLoader", lambda file: file.architecture == "medusa"),
    ),
)
DRAFTERS = {spec.name: spec for spec in _SPECS}
WEIGHTS = {spec.name: spec.source for spec in _SPECS if isinstance(spec.source, Weights)}


def retrieval_drafters(
    vocabulary: Vocabulary | None, source: Source | None = None
) -> list[Drafter]:
    """All that need no weights. Without a `source`, what is learned has no head and no file."""
    target = Target(vocabulary, source or Source(len(vocabulary.pieces) if vocabulary else 1))
    return [spec.source(target) for spec in _SPECS if not isinstance(spec.source, Weights)]


def drafter_for(file: GgufHeader, spec_types: Collection[str] = ()) -> str:
    """The name of the drafter that would run this GGUF."""
    able = [name for name, weights in WEIGHTS.items() if weights.recognizes(file)]
    return next((name for name in able if name in spec_types), able[0])
