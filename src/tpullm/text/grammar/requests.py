"""The grammar of one request: its structured output or its calls, from where the prompt leaves them."""

import json
from collections.abc import Iterable

from tpullm.errors import RequestError
from tpullm.params import SamplingParams, StructuredOutputsParams
from tpullm.text.chat.call_formats import NAME, CallConstraint
from tpullm.text.grammar.compiler import Compile, Grammar, Matcher
from tpullm.text.replies import Reply, Turn

_NO_GRAMMARS = "needs a tokenizer and an EOS token, and this engine lacks one"


def request_grammar(
    compile: Compile | None, params: SamplingParams, reply: Reply | None, stop_ids: Iterable[int]
) -> Grammar | None:
    """Return the request's grammar, or None if nothing constrains it."""
    structured = params.structured_outputs
    calls = _call_constraint(reply.turn, structured, stop_ids) if reply else None
    if compile is None:
        if structured or (calls and calls.choice != "auto"):
            raise RequestError(f"{'structured_outputs' if structured else 'a forced call'} {_NO_GRAMMARS}")
        return None
    if structured is None and calls is None:
        return None
    kind, source = structured.source if structured else (None, "")
    pending = reply.pending_reasoning() if reply else None
    # A grammar that has the reasoning's marks is for the reasoning too.
    if pending and kind in ("grammar", "structural_tag") and pending.marks.close in source:
        pending = None
    grammar = compile(kind, source, pending, calls)
    return _resumed(grammar, reply) if reply else grammar


def is_answer(structured: StructuredOutputsParams | None, turn: Turn) -> bool:
    """Say whether `structured` describes an answer alone. A tag or a grammar may write calls too."""
    if structured is None or structured.structural_tag is not None:
        return False
    syntax = turn.dialect.format.syntax
    marks = [trigger.partition(NAME)[0] for trigger in syntax.triggers] if syntax else []
    return not any(len(mark) > 1 and mark in (structured.grammar or "") for mark in marks)


def _call_constraint(
    turn: Turn, structured: StructuredOutputsParams | None, stop_ids: Iterable[int]
) -> CallConstraint | None:
    dialect, tools, choice = turn.dialect, turn.tools, turn.choice
    if not tools or not tools.schemas or choice == "none":
        return None
    syntax = dialect.format.syntax
    if choice != "auto" and structured:
        raise RequestError("structured_outputs and a tool_choice that forces a call each set the whole reply")
    if choice != "auto" and syntax is None:
        raise RequestError(
            "a tool_choice that forces a call needs to know how the model writes one, and its templates "
            "show no format that tpullm can write; pass tool_call_parser to Engine"
        )
    if syntax is None or (structured and not is_answer(structured, turn)):
        return None
    names = choice if isinstance(choice, tuple) else tools.schemas
    schemas = json.dumps({name: tools.schemas[name] for name in names})
    stops = map(dialect.tokenizer.token_text, (*dialect.eos_token_ids, *stop_ids))
    return CallConstraint(syntax, schemas, choice, tuple(stops))


def _resumed(grammar: Grammar, reply: Reply) -> Grammar:
    """Return the grammar after what the prompt has of the reply: a continued message, and sampled tokens."""
    turn, vocabulary = reply.turn, grammar.vocabulary
    continued = vocabulary.split(vocabulary.spelt(turn.continued)) if turn.continued else []
    if continued is None:
        raise RequestError("the message to continue has a character that this model's tokens cannot spell")
    token_ids = (*continued, *reply.sampled_ids)
    if not token_ids:
        return grammar

    def start() -> Matcher:
        matcher = grammar.start()
        for count, token_id in enumerate(token_ids):
            if not matcher.advance(token_id):
                text = "".join(map(turn.dialect.tokenizer.token_text, token_ids[: count + 1]))
                raise RequestError(
                    "the reply that this request continues does not fit its structured_outputs or its tools, "
                    f"at the end of {text[-80:]!r}; continue it as it was begun, or begin a new turn"
                )
        return matcher

    start()  # This refuses the request before it is added.
    return Grammar(vocabulary, start)
