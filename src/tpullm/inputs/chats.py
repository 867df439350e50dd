"""Turn messages into a prompt, with all that reading the reply will need."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tpullm.base.arguments import request_check as check
from tpullm.chat.calls import calls_in_content, choose_format
from tpullm.chat.messages import as_json, read_messages, read_tools, split_images
from tpullm.chat.tools import Tools, read_tool_choice
from tpullm.errors import RequestError
from tpullm.inputs.prompts import ParsedPrompt, PromptTarget, read_prompt
from tpullm.inputs.replies import Turn, Voice

_TAKEN = sorted(
    {
        "messages",
        "tools",
        "chat_template",
        "add_generation_prompt",
        "continue_final_message",
        "tokenize",
        "self",
    }
)


@dataclass(frozen=True)
class Chat:
    """One model, chat template and set of tools."""

    target: PromptTarget
    turn: Turn
    variables: Mapping[str, object]

    def render(
        self,
        messages: object,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool | str = False,
    ) -> tuple[str, list[object]]:
        """The text, and the pictures that it has places for."""
        conversation, images = split_images(check.items("a conversation", messages, "a list of messages"))
        if images and self.target.images is None:
            raise RequestError("a message has an image, and this model reads text only")
        voice, tools = self.turn.voice, self.turn.tools
        if voice.format.syntax and "tool_calls" not in voice.chat_template:
            conversation = [
                calls_in_content(each, voice.format.syntax) for each in read_messages(conversation)
            ]
        text = voice.tokenizer.render_chat(
            conversation,
            tools=tools and tools.given,
            chat_template=voice.chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables=self.variables,
        )
        return text, images

    def prompt(
        self,
        messages: object,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool | str = False,
    ) -> ParsedPrompt:
        text, images = self.render(
            messages,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        # The template writes the BOS, if the model wants one.
        given = {"prompt": text, "multi_modal_data": {"image": images}}
        parsed = read_prompt(given, self.target, add_special_tokens=False)
        return replace(parsed, turn=replace(self.turn, is_new=bool(add_generation_prompt)))

    def choosing(self, tool_choice: object) -> "Chat":
        return replace(self, turn=replace(self.turn, choice=read_tool_choice(tool_choice, self.turn.tools)))


class Chats:
    """Makes the chats of one engine."""

    def __init__(self, target: PromptTarget, eos_token_ids: tuple[int, ...], tool_call_parser: str) -> None:
        self._target, self._tokenizer = target, target.tokenizer

        @functools.lru_cache(32)
        def voice(source: str) -> Voice:
            assert target.tokenizer
            format = choose_format(tool_call_parser, source, target.tokenizer.templates.response)
            return Voice(target.tokenizer, eos_token_ids, format, source)

        self._voice = voice

    def voice(self) -> Voice | None:
        """For a prompt that was not made here, and may have been made with any of the model's templates."""
        if self._tokenizer is None:
            return None
        sources = self._tokenizer.templates.sources
        return self._voice(sources.get("tool_use", sources.get("default", "")))

    def chat(self, tools: object, tool_choice: object, chat_template: object, variables: object) -> Chat:
        if self._tokenizer is None:
            raise RequestError("chat needs a tokenizer, and this engine has none")
        variables = {} if variables is None else variables
        if not isinstance(variables, Mapping) or not all(
            isinstance(key, str) and key not in _TAKEN for key in variables
        ):
            raise check.refuse("chat_template_kwargs", variables, f"a dict of variables other than {_TAKEN}")
        given = read_tools(tools)
        voice = self._voice(self._tokenizer.templates.choose(chat_template, given is not None))
        copied = as_json(dict(variables), "The chat template's arguments")
        return Chat(self._target, Turn(voice, Tools(given) if given else None), copied).choosing(tool_choice)

    def parse(self, text: object, tools: object, chat_template: object) -> dict[str, object]:
        if not isinstance(text, str):
            raise check.refuse("text", text, "a string")
        voice = (
            self.voice() if chat_template is None else self.chat(tools, None, chat_template, None).turn.voice
        )
        if voice is None:
            raise RequestError("parse_message needs a tokenizer, and this engine has none")
        return voice.parse(text, Tools(given) if (given := read_tools(tools)) else None)
