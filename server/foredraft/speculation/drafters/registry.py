"""The drafters that need no weights, and so are at hand for every model."""

from foredraft.contracts.vocabulary import Vocabulary
from foredraft.speculation.drafters.grammar import GrammarDrafter
from foredraft.speculation.drafters.ngram_map import NgramMapDrafter, NgramMapValuesDrafter
from foredraft.speculation.drafters.ngram_mod import NgramModDrafter
from foredraft.speculation.drafters.ngram_simple import NgramSimpleDrafter
from foredraft.speculation.drafters.suffix import SuffixDrafter
from foredraft.speculation.session import Drafter


def retrieval_drafters(vocabulary: Vocabulary | None) -> list[Drafter]:
    return [
        GrammarDrafter(),
        SuffixDrafter(vocabulary),
        NgramSimpleDrafter(),
        NgramMapDrafter(),
        NgramMapValuesDrafter(),
        NgramModDrafter(),
    ]
