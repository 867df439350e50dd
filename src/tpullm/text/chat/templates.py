"""Find a model's chat templates, and choose and apply one."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from tpullm.base.files import is_present, read_json, read_text
from tpullm.errors import CheckpointError, RequestError
from tpullm.text.chat import deepseek_v32
from tpullm.text.chat.control_tokens import ControlTokens
from tpullm.text.chat.messages import REASONING, Message, SampledMark, as_json, has_parts, read_messages
from tpullm.text.chat.tools import read_tools
from tpullm.text.chat.typescript import tool_variables

# Put after the final message to find where it ends. Its last space shows whether the template trims.
_END_MARK = "TPULLM_END_OF_FINAL_MESSAGE "


@dataclass(frozen=True)
class ChatTemplates:
    """A model's templates, as Jinja source by name. Most have only "default"."""

    sources: Mapping[str, str]
    response: object = None
    """The `response_template`, as the file has it."""

    def render(
        self,
        messages: object,
        *,
        tools: object,
        chat_template: object,
        add_generation_prompt: object,
        continue_final_message: object,
        variables: Mapping[str, object],
        controls: ControlTokens | None = None,
        sampled: SampledMark | None = None,
    ) -> str:
        """Return the chat's text. With `controls` it has their breaks, and is ready to be tokenized."""
        from tpullm.text.chat.rendering import compile_template

        if add_generation_prompt and continue_final_message:
            raise RequestError(
                "add_generation_prompt starts a new message and continue_final_message extends the last "
                "one. Set only one of them."
            )
        conversation, schemas = read_messages(messages), read_tools(tools)
        template = compile_template(self.choose(chat_template, schemas is not None))
        if schemas and "tools" not in template.variables:
            raise RequestError(
                "The chat template never reads `tools`, so the model would not see them. "
                "Pass a chat_template that does, or describe the tools in a message."
            )
        context = {"documents": None} | as_json(dict(variables), "The chat template's arguments")
        context |= {"tools": schemas, "add_generation_prompt": bool(add_generation_prompt)}
        if controls:
            conversation = list(map(controls.escape_message, conversation))
            # A variable that is a text, such as bos_token, is the caller's. Tools and documents are data.
            for name, value in context.items():
                context[name] = value if isinstance(value, str) else controls.escape(value)
        if schemas and "tools_ts_str" in template.variables:
            context |= tool_variables(context["tools"])
        if continue_final_message:
            field = continue_final_message if isinstance(continue_final_message, str) else "content"
            _mark_end(conversation[-1], field)
        text = template.render(conversation, context, sampled)
        return _cut_at_mark(text, field) if continue_final_message else text

    def choose(self, name_or_source: object, has_tools: bool) -> str:
        """Return the source that `chat_template` names or is, or else the model's own for this chat."""
        match name_or_source:
            case str(name) if name in self.sources:
                return self.sources[name]
            case str(source) if "{{" in source or "{%" in source or source in self.sources.values():
                return source
        if name_or_source is not None:
            raise RequestError(
                f"chat_template={name_or_source!r:.80} is neither Jinja source nor one of the model's "
                f"templates {sorted(self.sources)}. To use a file, pass its text."
            )
        if has_tools and "tool_use" in self.sources:
            return self.sources["tool_use"]
        if "default" in self.sources:
            return self.sources["default"]
        if self.sources:
            raise RequestError(
                f"The model has no default template. Pass one of {sorted(self.sources)} as chat_template."
            )
        raise RequestError(
            "The model has no chat template, which is usual for a base model. "
            "Give it a plain prompt, use an instruct model, or pass chat_template."
        )


def read_chat_templates(folder: Path, configured: object, response: object = None) -> ChatTemplates:
    """Read a folder's templates. Template files win over `configured`, from tokenizer_config.json."""
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/[!.]*.jinja")}
    if is_present(folder / "chat_template.jinja"):
        paths["default"] = folder / "chat_template.jinja"
    if paths:
        sources = {name: read_text(path) for name, path in paths.items()}
    elif is_present(path := folder / "chat_template.json"):
        sources = _by_name(read_json(path).get("chat_template", False), path)
    else:
        sources = _by_name(configured, folder / "tokenizer_config.json")
    return ChatTemplates({name: source for name, source in sources.items() if source.strip()}, response)


def with_missing_template(templates: ChatTemplates, folder: Path, tokens: Collection[str]) -> ChatTemplates:
    """Give DeepSeek V3.2 the template that it lacks. V4 has the same token, and another format."""
    if templates.sources or "｜DSML｜" not in tokens or not is_present(path := folder / "config.json"):
        return templates
    is_v32 = read_json(path).get("model_type") == "deepseek_v32"
    return replace(templates, sources={"default": deepseek_v32.TEMPLATE}) if is_v32 else templates


def _by_name(value: object, path: Path) -> dict[str, str]:
    match value:
        case None:
            return {}
        case str():
            return {"default": value}
        case {"name": str(name), "template": str(source)}:
            return {name: source}
        case dict() if all(isinstance(source, str) for source in value.values()):
            return value
        case list() if all(isinstance(entry, dict) for entry in value):
            return {name: source for entry in value for name, source in _by_name(entry, path).items()}
    raise CheckpointError(
        f'{path}: "chat_template" must be Jinja source, or a list of {{"name": ..., "template": ...}}.'
    )


def _mark_end(message: Message, field: str) -> None:
    match message.get(field):
        case str(text):
            # Reasoning is there under several names, and the template reads any one.
            for name in REASONING if field in REASONING else [field]:
                if message.get(name) == text:
                    message[name] += _END_MARK
        case [*_, {"type": "text"} as last_part] if field == "content" and has_parts(message):
            last_part["text"] += _END_MARK
        case _:
            raise RequestError(
                f"continue_final_message is set, but the final message has no {field} to continue: "
                "it must end in text."
            )


def _cut_at_mark(text: str, field: str) -> str:
    before, mark, after = text.rpartition(_END_MARK.rstrip())
    if not mark:
        raise RequestError(
            "continue_final_message is set, but the chat template leaves the final message out, "
            f"or its {field}."
        )
    return before if after.startswith(" ") else before.rstrip()
