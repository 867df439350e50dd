"""The grammar of one request: its structured output or its calls, from where the prompt leaves them."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tpullm.errors import RequestError
from tpullm.params import SamplingParams, StructuredOutputsParams
from tpullm.text.chat.call_formats import NAME, Reasoning
from tpullm.text.grammar.compiler import Calls, Compile, Grammar, Matcher, Wait
from tpullm.text.replies import Reply, Turn

if TYPE_CHECKING:
    from tpullm.text.grammar.vocabulary import GrammarVocabulary

_NO_GRAMMARS = "needs a tokenizer and an EOS token, and this engine lacks one"


def request_grammar(
    compile: Compile | None, params: SamplingParams, reply: Reply | None, stop_ids: Iterable[int]
) -> Grammar | None:
    form = params.structured_outputs
    calls = _calls(reply.turn, form, stop_ids) if reply else None
    if compile is None:
        if form or (calls and calls.choice != "auto"):
            raise RequestError(f"{'structured_outputs' if form else 'a forced call'} {_NO_GRAMMARS}")
        return None
    if form is None and calls is None:
        return None
    kind, source = form.source if form else (None, "")
    wait = _wait(reply) if reply else None
    # A grammar that has the reasoning's marks is for the reasoning too.
    if wait and kind in ("grammar", "structural_tag") and wait.reasoning.close in source:
        wait = None
    grammar = compile(kind, source, wait, calls)
    return _resumed(grammar, reply) if reply else grammar


def is_answer(form: StructuredOutputsParams | None, turn: Turn) -> bool:
    """Whether the form is of an answer alone. A structural tag or a grammar may write the calls itself."""
    if form is None or form.structural_tag is not None:
        return False
    syntax = turn.voice.format.syntax
    marks = [trigger.partition(NAME)[0] for trigger in syntax.triggers] if syntax else []
    return not any(len(mark) > 1 and mark in (form.grammar or "") for mark in marks)


def _calls(turn: Turn, form: StructuredOutputsParams | None, stop_ids: Iterable[int]) -> Calls | None:
    voice, tools, choice = turn.voice, turn.tools, turn.choice
    if not tools or not tools.schemas or choice == "none":
        return None
    syntax = voice.format.syntax
    if choice != "auto" and form:
        raise RequestError("structured_outputs and a tool_choice that forces a call each set the whole reply")
    if choice != "auto" and syntax is None:
        raise RequestError(
            "a tool_choice that forces a call needs to know how the model writes one, and its templates "
            "show no format that tpullm can write; pass tool_call_parser to Engine"
        )
    if syntax is None or (form and not is_answer(form, turn)):
        return None
    names = choice if isinstance(choice, tuple) else tools.schemas
    schemas = json.dumps({name: tools.schemas[name] for name in names})
    return Calls(syntax, schemas, choice, tuple(map(voice.spell, (*voice.eos_token_ids, *stop_ids))))


def _wait(reply: Reply) -> Wait | None:
    """The reasoning that a grammar must wait for, as the prompt stood when the reply began."""
    if continued := reply.turn.continued:
        reply = replace(reply, turn=replace(reply.turn, begun=reply.begun.removesuffix(continued)))
    match reply.reasoning():
        case (Reasoning() as reasoning, "before" | "inside" as phase):
            return Wait(reasoning, phase == "inside")
    return None


def _resumed(grammar: Grammar, reply: Reply) -> Grammar:
    """Return the grammar after what the prompt has of the reply: a continued message, and sampled tokens."""
    turn, vocabulary = reply.turn, grammar.vocabulary
    given = vocabulary.split(vocabulary.spelt(turn.continued)) if turn.continued else []
    if given is None:
        raise RequestError("the message to continue has a character that this model's tokens cannot spell")
    token_ids = (*given, *reply.sampled_ids)
    if not token_ids:
        return grammar
    matcher = grammar.start()
    for count, token_id in enumerate(token_ids):
        if not matcher.advance(token_id):
            text = "".join(map(turn.voice.spell, token_ids[: count + 1]))
            raise RequestError(
                f"the reply that this request continues does not fit its structured_outputs or its tools, "
                f"at the end of {text[-80:]!r}; continue it as it was begun, or begin a new turn"
            )
    return _Resumed(grammar, token_ids)


@dataclass(frozen=True)
class _Resumed:
    """A grammar that has already taken some tokens."""

    grammar: Grammar
    token_ids: tuple[int, ...]

    @property
    def vocabulary(self) -> "GrammarVocabulary":
        return self.grammar.vocabulary

    def start(self) -> Matcher:
        matcher = self.grammar.start()
        for token_id in self.token_ids:
            matcher.advance(token_id)
        return matcher
