"""Text to token ids and back, whole or as a sample's tokens arrive."""

import hashlib
import json
import operator
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np

from tpullm.base import vllm_names
from tpullm.base.arguments import is_array
from tpullm.base.arguments import request_check as check
from tpullm.base.files import is_present, read_text
from tpullm.errors import CheckpointError, RequestError
from tpullm.text.chat.control_tokens import ControlTokens
from tpullm.text.chat.messages import Messages
from tpullm.text.chat.templates import ChatTemplates, read_chat_templates, with_missing_template
from tpullm.text.chat.tools import read_tools
from tpullm.text.tokenizers.batch_encoding import BatchEncoding, encoding_of, padded, truncated
from tpullm.text.tokenizers.json_file import parse_tokenizer_json, read_tiktoken_model
from tpullm.text.tokenizers.vocabulary import BatchSettings, Vocabulary, read_tokenizer_config

_TEMPLATES_KEPT = 32


class Tokenizer:
    """A model's tokenizer. Where transformers has a name for something, this has the same one."""

    def __init__(
        self, vocabulary: Vocabulary, templates: ChatTemplates, batches: BatchSettings | None = None
    ) -> None:
        self._vocabulary = vocabulary
        self.templates = templates
        self._bytes: dict[int, bytes] = {}
        self.named_tokens = vocabulary.named_tokens
        ids, named = vocabulary.ids, vocabulary.named_tokens
        self.vocab_size: int = max(ids.values()) + 1
        self.bos_token_id: int | None = ids.get(named["bos_token"]) if "bos_token" in named else None
        self.eos_token_id: int | None = ids.get(named["eos_token"]) if "eos_token" in named else None
        self.unk_token_id: int | None = ids.get(named["unk_token"]) if "unk_token" in named else None
        self.pad_token_id: int | None = ids.get(named["pad_token"]) if "pad_token" in named else None
        batches = batches or BatchSettings()
        self.padding_side, self.truncation_side = batches.padding_side, batches.truncation_side
        self.model_max_length = batches.model_max_length
        self.has_chat_template = bool(templates.sources)
        self.special_token_ids: frozenset[int] = vocabulary.special_ids
        self.added_token_ids: Mapping[str, int] = {piece: ids[piece] for piece in vocabulary.added_pieces}
        self._controls: dict[str, ControlTokens] = {}

    @overload
    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]: ...

    @overload
    def encode(self, text: str, add_special_tokens: bool = True, **options: Any) -> Any: ...

    def encode(self, text: str, add_special_tokens: bool = True, **options: Any) -> Any:
        """Return the text's ids, by default with the BOS or EOS that this model puts around a text.

        `options` are those of calling the tokenizer, such as `max_length` and `return_tensors`.
        """
        if not isinstance(text, str):
            raise RequestError(f"The text to encode must be a str, not {type(text).__name__}.")
        if options:
            return self(text, add_special_tokens=add_special_tokens, **options).input_ids
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"The text has a lone surrogate, {text[error.start]!a}, at position {error.start}, "
                "which is not a character. Remove it, or decode the text's source with its right encoding."
            ) from None
        return self._vocabulary.encode(text, bool(add_special_tokens))

    def decode(
        self,
        ids: int | Iterable[int],
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = False,
    ) -> str:
        """Return the text of a whole sequence. Bytes that are not UTF-8 become U+FFFD."""
        if clean_up_tokenization_spaces:
            raise RequestError("decode gives the exact text, so it takes no clean_up_tokenization_spaces")
        skipped = self.special_token_ids if skip_special_tokens else frozenset()
        return self._text(b"".join([self.token_bytes(id_) for id_ in _listed(ids) if id_ not in skipped]))

    def _text(self, data: bytes) -> str:
        if self._vocabulary.strips_first_space:
            data = data.removeprefix(b" ")
        return data.decode(errors="replace")

    def token_bytes(self, token_id: int, /) -> bytes:
        """Return the bytes that a token adds in the middle of a text, or none for an unused id."""
        data = self._bytes.get(token_id)
        if data is None:
            piece = self._pieces.get(token_id)
            if piece is None:
                return b""
            data = self._bytes[token_id] = self._vocabulary.piece_bytes(piece)
        return data

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    @cached_property
    def _pieces(self) -> dict[int, str]:
        return {id_: piece for piece, id_ in self._vocabulary.ids.items()}

    @cached_property
    def fingerprint(self) -> str:
        """A digest that two tokenizers share if each id means the same token to both."""
        return hashlib.sha256(json.dumps(sorted(self._pieces.items())).encode()).hexdigest()

    # What scripts call on transformers' tokenizers. The engine needs none of it.

    @check.keywords(vllm_names.TOKENIZER)
    def __call__(
        self,
        text: str | Sequence[str],
        *,
        add_special_tokens: bool = True,
        padding: bool | str = False,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        pad_to_multiple_of: int | None = None,
        padding_side: str | None = None,
        return_tensors: Literal["np", "jax"] | None = None,
        return_attention_mask: bool | None = None,
        return_token_type_ids: bool | None = None,
    ) -> BatchEncoding:
        """Encode one text or many, as `input_ids` and `attention_mask`."""
        if return_token_type_ids:
            raise RequestError("a decoder has one type of token, so there is no return_token_type_ids")
        if not isinstance(padding, bool):
            check.choice("padding, unless it is a bool,", padding, ["longest", "max_length", "do_not_pad"])
        if not isinstance(truncation, bool | None):
            check.choice("truncation, unless it is a bool,", truncation, ["longest_first", "do_not_truncate"])
        if truncation is None:
            truncation = max_length is not None and padding is False
        max_length = self.model_max_length if max_length is None else max_length

        is_batch = not isinstance(text, str)
        texts = check.items("text", text if is_batch else [text], "a string or a list of strings")
        rows = [self.encode(each, add_special_tokens) for each in texts]
        if truncation not in (False, "do_not_truncate") and max_length is not None:
            kept = tuple(map(len, self.ids_around_text)) if add_special_tokens else (0, 0)
            rows = [truncated(row, max_length, self.truncation_side, *kept) for row in rows]
        masks = [[1] * len(row) for row in rows]
        if padding not in (False, "do_not_pad"):
            if self.pad_token_id is None:
                raise RequestError("padding needs a token; set tokenizer.pad_token = tokenizer.eos_token")
            length = max(map(len, rows), default=0)
            if padding == "max_length":
                length = check.integer("max_length", max_length, 0)
            if pad_to_multiple_of is not None:
                length += -length % check.integer("pad_to_multiple_of", pad_to_multiple_of, 1)
            side = padding_side or self.padding_side
            rows = [padded(row, length, side, self.pad_token_id) for row in rows]
            masks = [padded(mask, length, side, 0) for mask in masks]
        encoding = encoding_of(rows, masks, is_batch, return_tensors)
        if return_attention_mask is False:
            del encoding["attention_mask"]
        return encoding

    @cached_property
    def ids_around_text(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The special tokens that `encode` puts before a text, and those that it puts after it."""
        whole, bare = self.encode("a"), self.encode("a", add_special_tokens=False)
        start = whole.index(bare[0])
        return tuple(whole[:start]), tuple(whole[start + len(bare) :])

    def batch_decode(
        self,
        sequences: Iterable[int | Iterable[int]],
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = False,
    ) -> list[str]:
        return [self.decode(ids, skip_special_tokens, clean_up_tokenization_spaces) for ids in sequences]

    def tokenize(self, text: str, *, add_special_tokens: bool = False) -> list[str]:
        """Return the text's tokens as the vocabulary spells them, such as "Ġthe"."""
        return self.convert_ids_to_tokens(self.encode(text, add_special_tokens))

    def convert_ids_to_tokens(self, ids: int | Sequence[int], skip_special_tokens: bool = False) -> Any:
        """Return the vocabulary's spelling of an id, or of each in a list. An unused id has None."""
        if np.ndim(ids) == 0:
            return self._pieces.get(*_listed(ids))
        skipped = self.special_token_ids if skip_special_tokens else frozenset()
        return [self._pieces.get(id_) for id_ in _listed(ids) if id_ not in skipped]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """Return the id of a token, or of each in a list. An unknown one has `unk_token_id`."""
        if isinstance(tokens, str):
            return self._vocabulary.ids.get(tokens, self.unk_token_id)
        return [self._vocabulary.ids.get(token, self.unk_token_id) for token in tokens]

    def convert_tokens_to_string(self, tokens: Iterable[str]) -> str:
        return self._text(b"".join(map(self._vocabulary.piece_bytes, tokens)))

    def get_vocab(self) -> dict[str, int]:
        return dict(self._vocabulary.ids)

    def __len__(self) -> int:
        return self.vocab_size

    @property
    def bos_token(self) -> str | None:
        return self.named_tokens.get("bos_token")

    @property
    def eos_token(self) -> str | None:
        return self.named_tokens.get("eos_token")

    @property
    def unk_token(self) -> str | None:
        return self.named_tokens.get("unk_token")

    @property
    def pad_token(self) -> str | None:
        return None if self.pad_token_id is None else self._pieces.get(self.pad_token_id)

    @pad_token.setter
    def pad_token(self, token: str | None) -> None:
        if token is not None and token not in self._vocabulary.ids:
            raise check.refuse("pad_token", token, "a token of the vocabulary, such as eos_token")
        self.pad_token_id = None if token is None else self._vocabulary.ids[token]

    @property
    def all_special_ids(self) -> list[int]:
        """The ids that `skip_special_tokens` leaves out."""
        return sorted(self.special_token_ids)

    @property
    def all_special_tokens(self) -> list[str]:
        return self.convert_ids_to_tokens(self.all_special_ids)

    @property
    def chat_template(self) -> str | None:
        """The default template's source. To use another, pass `chat_template` to a call."""
        return self.templates.sources.get("default")

    # Chats

    @overload
    def apply_chat_template(
        self, messages: Messages, *, tokenize: Literal[False], **options: object
    ) -> str: ...

    @overload
    def apply_chat_template(self, messages: Messages, **options: object) -> Any: ...

    def apply_chat_template(
        self,
        messages: Messages,
        *,
        tools: object = None,
        chat_template: object = None,
        add_generation_prompt: object = False,
        continue_final_message: object = False,
        tokenize: object = True,
        return_dict: object = False,
        return_tensors: object = None,
        **template_kwargs: object,
    ) -> Any:
        """Render a conversation with the model's chat template, as ids or, unless `tokenize`, as text.

        `tools` is a list of JSON-schema dicts. `chat_template` is Jinja source, or the name of one of
        the model's templates. `continue_final_message` may name the field to continue, such as
        "reasoning_content". `return_dict` gives "input_ids" and "attention_mask", and `return_tensors`
        makes each a batch of one. Other keyword arguments become variables of the template.

        In the ids, what users and tools wrote is ordinary text, even where it spells a special token.
        """
        for name, advice in vllm_names.CHAT_TEMPLATE.items():
            if template_kwargs.get(name):
                raise RequestError(f"apply_chat_template does not take {name}: {advice}")
        source = self.templates.choose(chat_template, read_tools(tools) is not None)
        controls = self.control_tokens(source)
        text = self.templates.render(
            messages,
            tools=tools,
            chat_template=source,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables={**self.named_tokens, **template_kwargs},
            controls=controls if tokenize else None,
        )
        if not tokenize:
            return text
        ids = self.encode_chat(text, controls)
        encoding = encoding_of([ids], [[1] * len(ids)], False, return_tensors)
        return encoding if return_dict else encoding["input_ids"]

    def control_tokens(self, source: str) -> ControlTokens:
        """Return the tokens that only the chat template with this source may write."""
        from tpullm.text.chat.rendering import compile_template

        if (controls := self._controls.get(source)) is None:
            added = self.added_token_ids
            special = [piece for piece, id_ in added.items() if id_ in self.special_token_ids]
            structure = compile_template(source).structure(self.named_tokens)
            controls = ControlTokens(special, added, structure, self.templates.sources.values())
            if len(self._controls) >= _TEMPLATES_KEPT:
                self._controls.clear()
            self._controls[source] = controls
        return controls

    def encode_chat(self, text: str, controls: ControlTokens, after: str | None = None) -> list[int]:
        """Tokenize what `templates.render` wrote. The template writes the BOS, if the model wants one.

        If the text goes on from earlier tokens, `after` is the token that it follows, or "" for any text.
        """
        first, *others = pieces = controls.split(text)
        ids = self.encode(first, False) if after is None else self._encode_after(after, first)
        for piece in others:
            ids += self._encode_after("", piece)
        if not unicodedata.is_normalized("NFKC", text):
            self._refuse_disguised_tokens(ids, pieces, controls)
        return ids

    def _encode_after(self, ending: str, text: str) -> list[int]:
        """Encode a text that follows `ending`, without the space that SentencePiece puts before a text."""
        alone = self.encode(text, False)
        if ending or b"".join(map(self.token_bytes, alone)) != text.encode():
            for lead in [ending] if ending else ["\n", "0"]:
                lead_ids, ids = self.encode(lead, False), self.encode(lead + text, False)
                if ids[: len(lead_ids)] == lead_ids:
                    return ids[len(lead_ids) :]
        return alone

    def _refuse_disguised_tokens(self, ids: list[int], pieces: list[str], controls: ControlTokens) -> None:
        """Refuse text that the tokenizer has normalized into a control token."""
        known = {self.added_token_ids[token] for token in controls.tokens if "unk" not in token.lower()}
        if sum(id_ in known for id_ in ids) > sum(map(controls.count, pieces)):
            raise RequestError(
                "A message has text that the tokenizer would normalize into a special token. "
                'Pass the text through unicodedata.normalize("NFKC", text) first.'
            )


def load_tokenizer(folder: Path) -> Tokenizer:
    folder = Path(folder)
    config = read_tokenizer_config(folder)
    if is_present(path := folder / "tokenizer.json"):
        vocabulary = parse_tokenizer_json(read_text(path), path, config)
    elif is_present(path := folder / "tokenizer.model"):
        from tpullm.text.tokenizers.sentencepiece_file import read_tokenizer_model

        vocabulary = read_tokenizer_model(path, config)
    elif is_present(path := folder / "tiktoken.model"):
        vocabulary = read_tiktoken_model(path, config)
    else:
        raise CheckpointError(
            f"{folder} has neither tokenizer.json nor tokenizer.model. Copy the model's tokenizer files "
            "there; transformers' save_pretrained() writes tokenizer.json from other formats."
        )
    templates = read_chat_templates(folder, config.chat_template, config.response_template)
    templates = with_missing_template(templates, folder, vocabulary.added_pieces)
    return Tokenizer(vocabulary, templates, config.batches)


def _listed(ids: Any) -> list[int]:
    """Return a list, given one id or many. An array is read at once, since it may be on a device."""
    if is_array(ids):
        ids = np.asarray(ids).tolist()
    try:
        return list(map(operator.index, ids if isinstance(ids, Iterable) else [ids]))
    except TypeError:
        raise check.refuse("ids", ids, "one sequence of token ids (batch_decode takes several)") from None
