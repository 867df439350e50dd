"""Turn messages into a prompt, with all that reading the reply will need."""

import functools
import uuid
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tpullm.base.arguments import request_check as check
from tpullm.batch.media import Layout
from tpullm.errors import RequestError
from tpullm.text.chat.calls import calls_in_content
from tpullm.text.chat.control_tokens import ControlTokens, common_start, without_breaks
from tpullm.text.chat.detection import choose_format
from tpullm.text.chat.messages import Message, Sampled, as_json, read_messages, split_images
from tpullm.text.chat.tool_listing import with_tool_listing
from tpullm.text.chat.tools import Tools, read_tool_choice, read_tools
from tpullm.text.prompts import ParsedPrompt, PromptTarget, refuse_if_far_too_long
from tpullm.text.replies import Turn, Voice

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


_OPEN: "weakref.WeakValueDictionary[uuid.UUID, Chats]" = weakref.WeakValueDictionary()
"""This process's engines, oldest first. An unpickled conversation finds its tokenizer among them."""


@dataclass(frozen=True)
class Chat:
    """One model, chat template and set of tools."""

    chats: "Chats"
    turn: Turn
    variables: Mapping[str, object]
    tool_call_parser: str

    @property
    def target(self) -> PromptTarget:
        return self.chats.target

    @property
    def controls(self) -> ControlTokens:
        return self.turn.voice.tokenizer.control_tokens(self.turn.voice.chat_template)

    def render(
        self,
        messages: object,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool | str = False,
        sampled: Sampled | None = None,
    ) -> str:
        """Return the text that `lay_out` takes, for messages whose pictures have been split off."""
        voice, tools = self.turn.voice, self.turn.tools
        conversation = read_messages(messages)
        for message in conversation:
            if message["role"] != "assistant" and isinstance(content := message.get("content"), str):
                refuse_if_far_too_long(content, voice.tokenizer, self.target.max_model_len)
        if voice.format.syntax and "tool_calls" not in voice.chat_template:
            # Arguments are escaped before they join the content, whose marks are the assistant's own.
            escaped = map(self.controls.escape_message, conversation)
            conversation = [calls_in_content(message, voice.format.syntax) for message in escaped]
        return voice.tokenizer.render_chat(
            conversation,
            tools=tools and tools.given,
            chat_template=voice.chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables=self.variables,
            controls=self.controls,
            sampled=sampled,
        )

    def split_images(self, messages: object) -> tuple[list[Message], list[object]]:
        """Return the messages with a place for each picture, and the pictures."""
        conversation, images = split_images(check.items("a conversation", messages, "a list of messages"))
        if images and self.target.images is None:
            raise RequestError("a message has an image, and this model reads text only")
        return conversation, images

    def lay_out(
        self, text: str, images: Sequence[object], start: int = 0, after: str | None = None
    ) -> Layout:
        """Tokenize a rendered text that begins at position `start`. `after` is as in `encode_chat`."""
        target, tokenizer = self.target, self.turn.voice.tokenizer
        refuse_if_far_too_long(without_breaks(text), tokenizer, target.max_model_len)
        token_ids = tuple(tokenizer.encode_chat(text, self.controls, after))
        layout = Layout(token_ids)
        if target.images:
            layout = target.images.lay_out(token_ids, images, target.max_model_len - 1 - start)
        check.token_ids("the chat's tokens", layout.token_ids, target.vocab_size)
        return layout

    def prompt(
        self,
        messages: object,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool | str = False,
    ) -> ParsedPrompt:
        conversation, images = self.split_images(messages)
        text = self.render(
            conversation,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        layout, text = self.lay_out(text, images), without_breaks(text)
        if not layout.token_ids:
            raise RequestError("the prompt is empty; it needs at least one token")
        continued = (
            _continued(text, conversation[-1], continue_final_message) if continue_final_message else ""
        )
        turn = replace(self.turn, is_new=bool(add_generation_prompt), continued=continued)
        return ParsedPrompt(layout, text, turn=turn)

    def saved(self) -> "SavedChat":
        voice, tools = self.turn.voice, self.turn.tools
        return SavedChat(
            self.chats.id,
            voice.tokenizer.fingerprint,
            voice.chat_template,
            self.tool_call_parser,
            tools.given if tools else None,
            self.turn.choice,
            self.variables,
        )

    def choosing(self, tool_choice: object) -> "Chat":
        return replace(self, turn=replace(self.turn, choice=read_tool_choice(tool_choice, self.turn.tools)))


def _continued(prompt: str, message: Message, field: bool | str) -> str:
    """Return as much of a message's text as the prompt ends with, since a template may trim or split it."""
    given = read_messages([message])[0][field if isinstance(field, str) else "content"]
    texts = [given] if isinstance(given, str) else [part.get("text", "") for part in given]
    spellings = (joiner.join(trimmed) for joiner in ("", "\n") for trimmed in (texts, map(str.strip, texts)))
    ends = (common_start(prompt[::-1], end[::-1]) for text in spellings for end in (text, text.rstrip()))
    return max(ends, key=len)[::-1]


@dataclass(frozen=True)
class SavedChat:
    """A chat as plain data, which names its tokenizer and does not hold it."""

    engine_id: uuid.UUID
    tokenizer_fingerprint: str
    chat_template: str
    tool_call_parser: str
    tools: Sequence[Message] | None
    choice: str | tuple[str]
    variables: Mapping[str, object]

    def reopen(self) -> Chat:
        """Open it on the engine that made it, or else on the newest one that has its tokenizer."""
        for chats in (_OPEN.get(self.engine_id), *reversed(list(_OPEN.values()))):
            if chats and chats.has_tokenizer(self.tokenizer_fingerprint):
                return chats.adopt(self)
        raise RequestError(
            "an unpickled conversation needs its tokenizer to grow, and no engine in this process has that "
            "tokenizer; build an Engine of the conversation's model first"
        )


class Chats:
    """Makes the chats of one engine."""

    def __init__(self, target: PromptTarget, eos_token_ids: tuple[int, ...], tool_call_parser: str) -> None:
        self.target, self._tokenizer, self._parser = target, target.tokenizer, tool_call_parser

        @functools.lru_cache(32)
        def voice(source: str, parser: str) -> Voice:
            assert target.tokenizer
            format = choose_format(parser, source, target.tokenizer.templates.response)
            return Voice(target.tokenizer, eos_token_ids, format, with_tool_listing(source, format))

        self._voice = voice
        self.id = uuid.uuid4()
        _OPEN[self.id] = self

    def has_tokenizer(self, fingerprint: str) -> bool:
        return self._tokenizer is not None and self._tokenizer.fingerprint == fingerprint

    def adopt(self, chat: Chat | SavedChat) -> Chat:
        """Return the same chat for this engine, which must read token ids as the chat's own engine did."""
        if isinstance(chat, Chat):
            if chat.chats is self or self._tokenizer is None:  # Without a tokenizer, ids are taken on trust.
                return chat
            chat = chat.saved()
        if not self.has_tokenizer(chat.tokenizer_fingerprint):
            raise RequestError(
                "the conversation was made with another tokenizer than this engine's, so its token ids would "
                "mean other things here; start anew with engine.conversation(talk.messages)"
            )
        voice = self._voice(chat.chat_template, chat.tool_call_parser)
        turn = Turn(voice, Tools(chat.tools) if chat.tools else None, chat.choice)
        return Chat(self, turn, chat.variables, chat.tool_call_parser)

    def voice(self) -> Voice | None:
        """For a prompt that was not made here, and may have been made with any of the model's templates."""
        if self._tokenizer is None:
            return None
        sources = self._tokenizer.templates.sources
        return self._voice(sources.get("tool_use", sources.get("default", "")), self._parser)

    def chat(self, tools: object, tool_choice: object, chat_template: object, variables: object) -> Chat:
        if self._tokenizer is None:
            raise RequestError("chat needs a tokenizer, and this engine has none")
        variables = {} if variables is None else variables
        if not isinstance(variables, Mapping) or not all(
            isinstance(key, str) and key not in _TAKEN for key in variables
        ):
            raise check.refuse("chat_template_kwargs", variables, f"a dict of variables other than {_TAKEN}")
        given = read_tools(tools)
        voice = self._voice(self._tokenizer.templates.choose(chat_template, given is not None), self._parser)
        copied = as_json(dict(variables), "The chat template's arguments")
        return Chat(self, Turn(voice, Tools(given) if given else None), copied, self._parser).choosing(
            tool_choice
        )

    def parse(self, text: object, tools: object, chat_template: object) -> dict[str, object]:
        if not isinstance(text, str):
            raise check.refuse("text", text, "a string")
        voice = (
            self.voice() if chat_template is None else self.chat(tools, None, chat_template, None).turn.voice
        )
        if voice is None:
            raise RequestError("parse_message needs a tokenizer, and this engine has none")
        return voice.parse(text, Tools(given) if (given := read_tools(tools)) else None)
