"""Put a model's reasoning, which is free, before the stages of a grammar."""

from collections.abc import Sequence

from tpullm.text.chat.call_formats import Reasoning, text
from tpullm.text.grammar.stages import Free, Stage
from tpullm.text.grammar.tags import Tags
from tpullm.text.grammar.vocabulary import GrammarVocabulary

_GAP = {"type": "regex", "pattern": r"\n{0,2}"}


def after_reasoning(
    stages: Sequence[Stage], reasoning: Reasoning, has_begun: bool, tags: Tags, vocabulary: GrammarVocabulary
) -> Sequence[Stage]:
    """Unless the prompt `has_begun` the reasoning, the model may do without it."""
    is_free = all(isinstance(stage, Free) for stage in stages)
    closing = [text(reasoning.close + reasoning.resume), *[_GAP] * (not reasoning.resume)]
    then = stages if is_free else [tags.bound({"type": "sequence", "elements": closing}, stages)]
    thought = Free([vocabulary.spelt(reasoning.close)], then, may_end=is_free)
    if has_begun:
        return [thought]
    opening = tags.bound(text(reasoning.open), [thought])
    opening.decides = True
    return [opening, *stages]
