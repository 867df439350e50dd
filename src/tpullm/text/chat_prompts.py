"""Turn messages into a prompt, with all that reading the reply will need."""

import functools
import uuid
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tpullm.base.arguments import request_check as check
from tpullm.batch.media import Layout
from tpullm.errors import RequestError
from tpullm.text.chat.control_tokens import ControlTokens, common_start, without_breaks
from tpullm.text.chat.format_detection import calls_in_content, choose_format, with_tool_listing
from tpullm.text.chat.messages import Message, SampledMark, as_json, read_messages, split_images
from tpullm.text.chat.tools import Tools, read_tool_choice
from tpullm.text.prompts import ParsedPrompt, PromptTarget, refuse_if_far_too_long
from tpullm.text.replies import ChatDialect, Turn

_ARGUMENTS = ["chat_template", "add_generation_prompt", "continue_final_message", "tokenize"]
_RESERVED = sorted(["messages", "tools", "self", *_ARGUMENTS])
"""The names that `chat_template_kwargs` may not have."""
_FACTORIES: "weakref.WeakValueDictionary[uuid.UUID, ChatFactory]" = weakref.WeakValueDictionary()
"""This process's engines, oldest first. An unpickled conversation finds its tokenizer among them."""


@dataclass(frozen=True)
class Chat:
    """Renders messages for one model, chat template and set of tools."""

    factory: "ChatFactory"
    turn: Turn
    variables: Mapping[str, object]
    tool_call_parser: str

    @property
    def controls(self) -> ControlTokens:
        return self.turn.dialect.tokenizer.control_tokens(self.turn.dialect.chat_template)

    def render(
        self,
        messages: object,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool | str = False,
        sampled: SampledMark | None = None,
    ) -> str:
        """Return the text that `lay_out` takes, for messages whose pictures have been split off."""
        dialect, tools = self.turn.dialect, self.turn.tools
        conversation = read_messages(messages)
        for message in conversation:
            if message["role"] != "assistant" and isinstance(content := message.get("content"), str):
                refuse_if_far_too_long(content, dialect.tokenizer, self.factory.target.max_model_len)
        if dialect.format.syntax and "tool_calls" not in dialect.chat_template:
            # Arguments are escaped before they join the content, whose marks are the assistant's own.
            escaped = map(self.controls.escape_message, conversation)
            conversation = [calls_in_content(message, dialect.format.syntax) for message in escaped]
        return dialect.tokenizer.templates.render(
            conversation,
            tools=tools and tools.definitions,
            chat_template=dialect.chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables={**dialect.tokenizer.named_tokens, **self.variables},
            controls=self.controls,
            sampled=sampled,
        )

    def split_images(self, messages: object) -> tuple[list[Message], list[object]]:
        """Return the messages with a place for each picture, and the pictures."""
        conversation, images = split_images(check.items("a conversation", messages, "a list of messages"))
        if images and self.factory.target.images is None:
            raise RequestError("a message has an image, and this model reads text only")
        return conversation, images

    def lay_out(
        self, text: str, images: Sequence[object], start: int = 0, after: str | None = None
    ) -> Layout:
        """Tokenize a rendered text that begins at position `start`. `after` is as in `encode_chat`."""
        target, tokenizer = self.factory.target, self.turn.dialect.tokenizer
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
        continued = ""
        if continue_final_message:
            continued = _continued_text(text, conversation[-1], continue_final_message)
        turn = replace(self.turn, is_new=bool(add_generation_prompt), continued=continued)
        return ParsedPrompt(layout, text, turn=turn)

    def saved(self) -> "SavedChat":
        dialect, tools = self.turn.dialect, self.turn.tools
        return SavedChat(
            self.factory.id,
            dialect.tokenizer.fingerprint,
            dialect.chat_template,
            self.tool_call_parser,
            tools.definitions if tools else None,
            self.turn.choice,
            self.variables,
        )

    def with_tool_choice(self, tool_choice: object) -> "Chat":
        return replace(self, turn=replace(self.turn, choice=read_tool_choice(tool_choice, self.turn.tools)))


def _continued_text(prompt: str, message: Message, field: bool | str) -> str:
    """Return as much of a message's text as the prompt ends with, since a template may trim or split it."""
    content = read_messages([message])[0][field if isinstance(field, str) else "content"]
    texts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
    spellings = [joiner.join(parts) for joiner in ("", "\n") for parts in (texts, map(str.strip, texts))]
    spellings += [text.rstrip() for text in spellings]
    backwards = prompt[::-1]
    return max((common_start(backwards, text[::-1]) for text in spellings), key=len)[::-1]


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
        """Reopen the chat on the engine that made it, or else on the newest one that has its tokenizer."""
        for factory in (_FACTORIES.get(self.engine_id), *reversed(list(_FACTORIES.values()))):
            if factory and factory.has_tokenizer(self.tokenizer_fingerprint):
                return factory.adopt(self)
        raise RequestError(
            "an unpickled conversation needs its tokenizer to grow, and no engine in this process has that "
            "tokenizer; build an Engine of the conversation's model first"
        )


class ChatFactory:
    """Makes the chats of one engine."""

    def __init__(self, target: PromptTarget, eos_token_ids: tuple[int, ...], tool_call_parser: str) -> None:
        self.target, self._tokenizer, self._parser = target, target.tokenizer, tool_call_parser

        @functools.lru_cache(32)
        def dialect(source: str, parser: str) -> ChatDialect:
            assert target.tokenizer
            format = choose_format(parser, source, target.tokenizer.templates.response)
            return ChatDialect(target.tokenizer, eos_token_ids, format, with_tool_listing(source, format))

        self._dialect = dialect
        self.id = uuid.uuid4()
        _FACTORIES[self.id] = self

    def has_tokenizer(self, fingerprint: str) -> bool:
        return self._tokenizer is not None and self._tokenizer.fingerprint == fingerprint

    def adopt(self, chat: Chat | SavedChat) -> Chat:
        """Return the same chat for this engine, which must read token ids as the chat's own engine did."""
        if isinstance(chat, Chat):
            if chat.factory is self or self._tokenizer is None:  # With no tokenizer, ids are taken on trust.
                return chat
            chat = chat.saved()
        if not self.has_tokenizer(chat.tokenizer_fingerprint):
            raise RequestError(
                "the conversation was made with another tokenizer than this engine's, so its token ids would "
                "mean other things here; start anew with engine.conversation(talk.messages)"
            )
        dialect = self._dialect(chat.chat_template, chat.tool_call_parser)
        turn = Turn(dialect, Tools.of(chat.tools), chat.choice)
        return Chat(self, turn, chat.variables, chat.tool_call_parser)

    def dialect(self) -> ChatDialect | None:
        """Return the dialect for a plain prompt, which any of the model's templates may have written."""
        if self._tokenizer is None:
            return None
        sources = self._tokenizer.templates.sources
        return self._dialect(sources.get("tool_use", sources.get("default", "")), self._parser)

    def chat(self, tools: object, tool_choice: object, chat_template: object, variables: object) -> Chat:
        """Check the arguments of `engine.chat`, and return the chat that they describe."""
        if self._tokenizer is None:
            raise RequestError("chat needs a tokenizer, and this engine has none")
        variables = {} if variables is None else variables
        if not isinstance(variables, Mapping) or not all(
            isinstance(key, str) and key not in _RESERVED for key in variables
        ):
            wanted = f"a dict of variables other than {_RESERVED}"
            raise check.refuse("chat_template_kwargs", variables, wanted)
        checked_tools = Tools.of(tools)
        source = self._tokenizer.templates.choose(chat_template, has_tools=checked_tools is not None)
        copied = as_json(dict(variables), "The chat template's arguments")
        choice = read_tool_choice(tool_choice, checked_tools)
        turn = Turn(self._dialect(source, self._parser), checked_tools, choice)
        return Chat(self, turn, copied, self._parser)

    def parse(self, text: object, tools: object, chat_template: object) -> Message:
        if not isinstance(text, str):
            raise check.refuse("text", text, "a string")
        if chat_template is not None:
            turn = self.chat(tools, None, chat_template, None).turn
            return turn.dialect.parse(text, turn.tools)
        if (dialect := self.dialect()) is None:
            raise RequestError("parse_message needs a tokenizer, and this engine has none")
        return dialect.parse(text, Tools.of(tools))
