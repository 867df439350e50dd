"""`tpullm chat`: a conversation in the terminal."""

import argparse
import contextlib
import importlib
import os
import re
import sys
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tpullm.base.display import printable
from tpullm.base.files import parse_object
from tpullm.engine.engine import Engine
from tpullm.errors import RequestError
from tpullm.outputs import CompletionOutput
from tpullm.params import SamplingParams
from tpullm.text.chat.messages import Message
from tpullm.text.conversation import Conversation
from tpullm.text.deltas import MessageDeltas
from tpullm.tools.flags import DEFAULT_MODEL, engine_options, flags_set, new_parser

_HELP = "Ctrl-C stops a reply, /clear starts a new conversation, and Ctrl-D ends."


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    sampling = flags_set(args, "max_tokens", "temperature", "top_p", "top_k")
    SamplingParams(**sampling)  # refuse a wrong value before the model loads
    seed = int.from_bytes(os.urandom(4)) if args.seed is None else args.seed
    with Engine(args.model, **{"max_num_seqs": 1, "seed": seed, **engine_options(args)}) as engine:
        params = replace(engine.get_default_sampling_params(), **sampling)
        chat = TerminalChat(engine, params, args.system, args.chat_template_kwargs)
        try:
            if sys.stdin.isatty():
                _converse(chat)
            else:
                for line in sys.stdin:
                    chat.enter(line.removeprefix("\ufeff").rstrip("\r\n"))
        except UnicodeDecodeError as error:
            raise RequestError(f"standard input is not text in {error.encoding}") from None


def _parser() -> argparse.ArgumentParser:
    parser = new_parser("tpullm chat", f"Talk with a model. Each line is a message. {_HELP}")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub id or a folder (default: %(default)s)")
    parser.add_argument("--system", help="the system prompt")
    parser.add_argument(
        "--chat-template-kwargs", type=_json_object, help="JSON, such as '{\"enable_thinking\": false}'"
    )
    parser.add_argument("--max-tokens", type=int, help="for each reply (default: as many as fit)")
    for flag, kind in (("--temperature", float), ("--top-p", float), ("--top-k", int)):
        parser.add_argument(flag, type=kind, help="default: the checkpoint's")
    parser.add_argument("--seed", type=int, help="default: other replies each time")
    return parser


def _json_object(text: str) -> Mapping[str, object]:
    if (parsed := parse_object(text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
    return parsed


def _converse(chat: "TerminalChat") -> None:
    """Read a person's lines. Unlike a pipe, a person can go on after a refusal or Ctrl-C."""
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # `input` then has editing and a history
    _note(_HELP)
    while True:
        try:
            chat.enter(input(">>> "))
        except RequestError as error:
            _note(str(error))
        except KeyboardInterrupt:
            print(file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return


class TerminalChat:
    """The messages so far. A question joins them only together with its answer."""

    def __init__(
        self,
        engine: Engine,
        params: SamplingParams,
        system: str | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
    ) -> None:
        self._engine, self._params, self._variables = engine, params, chat_template_kwargs
        self._opening: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self.messages = list(self._opening)
        # If the model cannot chat, say so before anyone has typed.
        self._prompt({"role": "user", "content": "?"})

    def enter(self, line: str) -> None:
        """Take a line of input: a message, a command or nothing."""
        if line.strip() == "/clear":
            self.messages = list(self._opening)
            _note("The conversation starts anew.")
        elif line.strip():
            self._answer({"role": "user", "content": line})

    def _prompt(self, question: Message) -> Conversation:
        return self._engine.conversation([*self.messages, question], chat_template_kwargs=self._variables)

    def _ask(self, question: Message, request_id: str) -> MessageDeltas:
        try:
            self._engine.add_request(self._prompt(question), self._params, request_id=request_id)
        except RequestError as error:
            raise RequestError(
                f"That message was not sent: {str(error).rstrip('.')}. The conversation is as it was, and "
                "/clear starts a new one."
            ) from None
        reply = self._engine.core.ledger.live[request_id].spec.rules.reply
        assert reply
        return MessageDeltas(reply, self._params.stop or ())

    def _answer(self, question: Message) -> None:
        request_id, printer = uuid.uuid4().hex, _ReplyPrinter()
        try:
            completion = self._run(request_id, self._ask(question, request_id), printer)
        finally:  # after Ctrl-C, the model remembers as much of its answer as the reader has seen
            self._engine.abort_request(request_id)
            printer.end()
            if printer.answer:
                self.messages += [question, printer.message]
        if completion.error:
            raise RequestError(f"The reply failed: {completion.error}")
        if completion.finish_reason == "length":
            _note(self._why_cut(completion))
        if not printer.answer:
            _note("The model gave no answer, so the conversation is as it was.")

    def _run(self, request_id: str, deltas: MessageDeltas, printer: "_ReplyPrinter") -> CompletionOutput:
        while True:
            for output in self._engine.step():
                if output.request_id == request_id:
                    (completion,) = output.outputs
                    printer.show(deltas.take(completion))
                    if output.finished:
                        return completion

    def _why_cut(self, completion: CompletionOutput) -> str:
        if len(completion.token_ids) == self._params.max_tokens:
            return f"The reply was cut at --max-tokens {self._params.max_tokens}."
        limit = f"max_model_len={self._engine.max_model_len}"
        if completion.stop_reason == "kv_capacity":
            limit = f"num_blocks={self._engine.config.num_blocks}"
        return f"The reply was cut, because the context is full ({limit}). /clear starts a new conversation."


class _ReplyPrinter:
    """Prints what a growing message gains: its reasoning on standard error, and its answer on the output."""

    def __init__(self) -> None:
        self.answer = self._reasoning = ""

    @property
    def message(self) -> Message:
        reasoning = {"reasoning_content": self._reasoning} if self._reasoning else {}
        return {"role": "assistant", "content": self.answer, **reasoning}

    def show(self, delta: Mapping[str, str]) -> None:
        if piece := delta.get("reasoning_content"):
            self._reasoning += piece
            _print_faint(piece)
        piece = delta.get("content", "")
        if piece := piece if self.answer else piece.lstrip():
            if self._reasoning and not self.answer:
                print("\n", file=sys.stderr, flush=True)
            self.answer += piece
            print(without_controls(piece), end="", flush=True)

    def end(self) -> None:
        if self.answer or self._reasoning:
            print(flush=True)


def without_controls(text: str) -> str:
    """Spell out whatever a terminal would obey, apart from line breaks and tabs."""
    return re.sub(r"[^\n\t]+", lambda match: printable(match[0]), text)


def _note(text: str) -> None:
    _print_faint(f"[{text}]\n")


def _print_faint(text: str) -> None:
    text = without_controls(text)
    is_styled = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    print(f"\x1b[2m{text}\x1b[0m" if is_styled else text, end="", file=sys.stderr, flush=True)
