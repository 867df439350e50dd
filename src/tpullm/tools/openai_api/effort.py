"""OpenAI's `reasoning_effort`, in the variables of a chat template."""

from dataclasses import replace

from tpullm.base.arguments import request_check as check
from tpullm.errors import RequestError
from tpullm.text.chat_prompts import Chat
from tpullm.text.prompts import ParsedPrompt
from tpullm.text.replies import Reply

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# The template of gpt-oss prints any word, but the model was trained on these.
_HARMONY_MARK, _HARMONY_EFFORTS = "<|channel|>analysis", ("low", "medium", "high")
_SWITCHES = ("enable_thinking", "thinking")  # The first is Qwen's and Gemma's, and the second DeepSeek's.
_GREETING = [{"role": "user", "content": "Hello"}]


def with_reasoning_effort(chat: Chat, effort: object) -> Chat:
    """Set the effort in whichever variables the template reads, or raise RequestError if that does nothing.

    A model that has no levels of effort reasons at any but "none".
    """
    source = chat.turn.dialect.chat_template
    check.choice("reasoning_effort", effort, _HARMONY_EFFORTS if _HARMONY_MARK in source else _EFFORTS)
    should_reason = effort != "none"
    settings = {"reasoning_effort": effort, **dict.fromkeys(_SWITCHES, should_reason)}
    for name, value in settings.items():
        if chat.variables.get(name, value) != value:
            raise RequestError(
                f"reasoning_effort={effort!r} contradicts {name} in chat_template_kwargs; give only one"
            )
    chat = replace(chat, variables={**chat.variables, **settings})

    prompt = _first_turn(chat, should_reason)
    is_heeded = "reasoning_effort" in source or prompt.text != _first_turn(chat, not should_reason).text
    pending = Reply(prompt.turn or chat.turn, prompt.layout.token_ids).pending_reasoning()
    reasons = should_reason if is_heeded else pending is not None
    if reasons != should_reason:
        cause = "cannot turn reasoning off" if reasons else "shows no reasoning"
        raise RequestError(
            f"reasoning_effort={effort!r} would do nothing, since the chat template {cause}; leave it out"
        )
    return chat


def _first_turn(chat: Chat, switched_on: bool) -> ParsedPrompt:
    """Return the prompt of a first turn, with the template's switches for reasoning on or off."""
    variables = {**chat.variables, **dict.fromkeys(_SWITCHES, switched_on)}
    return replace(chat, variables=variables).prompt(_GREETING)
