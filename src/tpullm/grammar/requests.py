"""The grammar of one request: its structured output or its tools' calls, after any reasoning."""

import warnings
from collections.abc import Iterable

from tpullm.chat.call_formats import Reasoning
from tpullm.chat.calls import arguments_schema, calls_tag
from tpullm.errors import RequestError
from tpullm.grammar.compiler import Compile, Grammar, Wait
from tpullm.inputs.replies import Reply
from tpullm.params import SamplingParams

_NO_GRAMMARS = "needs a tokenizer and an EOS token, and this engine lacks one"


def request_grammar(
    compile: Compile | None, params: SamplingParams, reply: Reply | None, stop_ids: Iterable[int]
) -> Grammar | None:
    choice = reply.turn.choice if reply and reply.turn.tools else "none"
    must_call = choice not in ("auto", "none")
    if params.structured_outputs:
        if must_call:
            raise RequestError(
                "structured_outputs and a tool_choice that forces a call each set the whole reply"
            )
        if compile is None:
            raise RequestError(f"structured_outputs {_NO_GRAMMARS}")
        kind, source = params.structured_outputs.source
        wait = _wait(reply, is_answer=kind != "structural_tag") if reply else None
        # A grammar that has the reasoning's marks is for the reasoning too.
        spells_it = wait and kind in ("grammar", "structural_tag") and wait.reasoning.close in source
        return compile(kind, source, None if spells_it else wait)
    if reply is None or choice == "none" or not (must_call or (compile and reply.turn.voice.format.syntax)):
        return None
    try:
        return _calls(compile, reply, stop_ids)
    except RequestError as error:
        if must_call:
            raise
        warnings.warn(
            f"Calls to these tools are not constrained, so they may be invalid: {error}", stacklevel=2
        )
        return None


def _calls(compile: Compile | None, reply: Reply, stop_ids: Iterable[int]) -> Grammar | None:
    voice, tools, choice = reply.turn.voice, reply.turn.tools, reply.turn.choice
    if compile is None:
        raise RequestError(f"a tool_choice that forces a call {_NO_GRAMMARS}")
    if (syntax := voice.format.syntax) is None:
        raise RequestError(
            "a tool_choice that forces a call needs to know how the model writes one, and its templates "
            "show no format that tpullm can write; pass tool_call_parser to Engine"
        )
    if not tools or not tools.parameters:
        return None
    if choice != "auto" and any(trigger.partition("\0")[0] in reply.begun for trigger in syntax.triggers[:1]):
        raise RequestError(
            'the prompt has begun a call, which a forced one cannot go on with; use tool_choice="auto"'
        )
    names = choice if isinstance(choice, tuple) else tools.parameters
    schemas = {name: arguments_schema(tools.parameters[name]) for name in names}
    stops = [voice.spell(id_) for id_ in (*voice.eos_token_ids, *stop_ids)]
    return compile("structural_tag", calls_tag(syntax, schemas, choice, stops), _wait(reply, is_answer=False))


def _wait(reply: Reply, is_answer: bool) -> Wait | None:
    match reply.reasoning():
        case (Reasoning() as reasoning, "before" | "inside" as phase):
            return Wait(reasoning if is_answer else reasoning._replace(answer=""), phase == "inside")
    return None
