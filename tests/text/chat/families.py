"""Small chat templates with the published ones' traps, and an engine without a model that speaks them."""

import json
import re
import tempfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tests.tiny_tokenizers import write_byte_level_tokenizer
from tpullm import Engine, SamplingParams
from tpullm.batch.media import Layout
from tpullm.testing import ToyModel
from tpullm.testing.toy import ToyImages
from tpullm.text.chat import deepseek_v32
from tpullm.text.grammar.compiler import GrammarCompiler
from tpullm.text.tokenizers.tokenizer import load_tokenizer


@dataclass(frozen=True)
class Family:
    template: str
    eos: tuple[str, ...]
    special: tuple[str, ...] = ()
    ordinary: tuple[str, ...] = ()
    """Tokens that are text. Some run past the end of a mark."""
    several: bool = True
    response_template: str | None = None


def _turns(
    user,
    assistant,
    tool,
    opening,
    top="{% if tools %}{{ tools | map(attribute='function.name') | join }}{% endif %}",
):
    return (
        f"{top}{{% for m in messages %}}{{% if m.role == 'assistant' %}}{assistant}"
        f"{{% elif m.role == 'tool' %}}{tool}{{% else %}}{user}{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{opening}{{% endif %}}"
    ).replace("\n", "{{ '\\n' }}")


def _calls(each, between=""):
    loop = "{% for call in m.tool_calls or [] %}{% set f = call.function %}"
    return f"{loop}{each}{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}"


def _chatml(call, opening=""):
    # Reasoning is shown in the last turn only, and results share one turn.
    return _turns(
        "<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ part.text or '<image>' }}{% endfor %}{% endif %}<|im_end|>\n",
        "<|im_start|>assistant\n{% if loop.last %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
        "{{ m.content }}" + _calls(call, "\n") + "<|im_end|>\n",
        "{% if loop.previtem.role != 'tool' %}<|im_start|>user{% endif %}\n<result>{{ m.content }}</result>"
        "{% if loop.last or loop.nextitem.role != 'tool' %}<|im_end|>\n{% endif %}",
        "<|im_start|>assistant\n" + opening,
    )


def _mistral(calls):
    nine = (
        "{% if m.tool_call_id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}"
    )
    result = nine + "[TOOL_RESULTS]{{ m.tool_call_id }} {{ m.content }}[/TOOL_RESULTS]"
    template = _turns("[INST]{{ m.content }}[/INST]", "{{ m.content }}" + calls + "</s>", result, "")
    return Family(
        template, ("</s>",), ("[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[/TOOL_RESULTS]")
    )


def _llama(start, end, eot, eom, call, special, several):
    def header(role):
        return f"{start}{role}{end}\n\n"

    template = _turns(
        header("{{ m.role }}") + "{{ m.content }}" + eot,
        header("assistant") + "{{ m.content }}{% if m.tool_calls %}" + call + "{% endif %}" + eot,
        header("ipython") + "{{ m.content }}" + eot,
        header("assistant"),
    )
    return Family(template, (eot, eom), (start, end, *special), ("(x", '",\n'), several)


def _deepseek(call, between):
    calls = _calls(f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>", between)
    template = _turns(
        "<｜User｜>{{ m.content }}",
        "{% if loop.previtem.role != 'tool' %}<｜Assistant｜>{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}<｜tool▁calls▁begin｜>" + calls + "<｜tool▁calls▁end｜>{% endif %}"
        "<｜end▁of▁sentence｜>",
        "<｜tool▁output▁begin｜>{{ m.content }}<｜tool▁output▁end｜>",
        "{% if messages[-1].role != 'tool' %}<｜Assistant｜>{% endif %}",
    )
    # Its tokenizer calls none of its marks special.
    return Family(template, ("<｜end▁of▁sentence｜>",), (), tuple(re.findall("<｜.*?｜>", template)))


_KIMI = _turns(
    "<|im_user|>user<|im_middle|>{{ m.content }}<|im_end|>",
    "<|im_assistant|>assistant<|im_middle|>{{ m.content }}{% if m.tool_calls %}<|tool_calls_section_begin|>"
    + _calls(
        "<|tool_call_begin|>functions.{{ f.name }}:{{ loop.index0 }}<|tool_call_argument_begin|>"
        "{{ f.arguments | tojson }}<|tool_call_end|>"
    )
    + "<|tool_calls_section_end|>{% endif %}<|im_end|>",
    "<|im_system|>tool<|im_middle|>{{ m.tool_call_id }} {{ m.content }}<|im_end|>",
    "<|im_assistant|>assistant<|im_middle|>",
)
_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}'
_HERMES = _chatml("<tool_call>\n" + _JSON + "}\n</tool_call>")
_XML = (
    "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments | items %}<parameter={{ key }}>\n"
    "{{ value | tojson if value is iterable and value is not string else value }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>"
)
_GEMMA_VALUE = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    '{% for key, item in v | dictsort %}{{ key }}:{{ show(item) }}{{ "," * (not loop.last) }}{% endfor %}}'
    '{% elif v is sequence %}[{% for item in v %}{{ show(item) }}{{ "," * (not loop.last) }}{% endfor %}]'
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}{{ tools | length if tools }}"
)
_BARE = "{{ value if value is string else value | tojson }}"
_THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"


def _arguments(each):
    return f"{{% for key, value in f.arguments | items %}}{each}{{% endfor %}}"


def _glm(gap, opening):
    # It closes no turn: the model stops at the token that opens the next message.
    pair = f"<arg_key>{{{{ key }}}}</arg_key>{gap}<arg_value>{_BARE}</arg_value>{gap}"
    template = _turns(
        "<|{{ m.role }}|>{{ m.content }}",
        f"<|assistant|>{gap}<think>{{{{ m.reasoning_content if loop.last }}}}</think>{{{{ m.content }}}}"
        + _calls(f"{gap}<tool_call>{{{{ f.name }}}}{gap}{_arguments(pair)}</tool_call>"),
        "{{ '<|observation|>' if loop.previtem.role != 'tool' }}<result>{{ m.content }}</result>",
        "<|assistant|>" + opening,
    )
    marks = (*_MARKS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    # A tag has its line break in the source, as in the published template.
    template = template.replace("</arg_key>{{ '\\n' }}", "</arg_key>\n")
    return Family(template, ("<|user|>", "<|observation|>"), ("<|assistant|>", "<|system|>"), marks)


_MINIMAX = _turns(
    "]~b]user\n{{ m.content }}[e~[\n",
    "]~b]ai\n<think>\n{{ m.reasoning_content }}\n</think>\n\n{{ m.content }}"
    "{% if m.tool_calls %}\n<minimax:tool_call>\n"
    + _calls(
        '<invoke name="{{ f.name }}">\n'
        + _arguments('<parameter name="{{ key }}">' + _BARE + "</parameter>\n")
        + "</invoke>\n"
    )
    + "</minimax:tool_call>{% endif %}[e~[\n",
    "]~b]tool\n{{ m.content }}[e~[\n",
    "]~b]ai\n<think>\n",
)
_DSML_MARKS = ("<｜begin▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>", "<think>", "</think>")
# A dict is written as JSON, and any other value as Python writes it.
_LFM2 = _chatml(
    "{{ '<|tool_call_start|>[' if loop.first }}{{ f.name }}("
    + _arguments(
        "{{ key }}={{ value | tojson if value is string or value is mapping else value }}"
        "{{ ', ' if not loop.last }}"
    )
    + "){{ ']<|tool_call_end|>' if loop.last else ',' }}"
).replace("{% if not loop.last %}{{ '\\n' }}", "{% if not loop.last %} ")
# It deletes a switch from what users write, and a line break comes before its EOS.
_NEMOTRON = _turns(
    "<SPECIAL_11>User\n{{ m.content.replace('/think', '').replace('/no_think', '') }}\n",
    "<SPECIAL_11>Assistant\n"
    + _THOUGHT
    + "{{ m.content | trim }}{% if m.tool_calls %}<TOOLCALL>["
    + _calls(_JSON + "}", ", ")
    + "]</TOOLCALL>{% endif %}\n<SPECIAL_12>\n",
    "<SPECIAL_11>User\n[{{ m.content }}]\n",
    "<SPECIAL_11>Assistant\n",
)
_GRANITE = _turns(
    "<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|end_of_text|>\n",
    "<|start_of_role|>assistant<|end_of_role|>{{ m.content }}{% if m.tool_calls %}<|tool_call|>["
    + _calls(_JSON + "}", ", ")
    + "]{% endif %}<|end_of_text|>\n",
    "<|start_of_role|>tool<|end_of_role|>{{ m.content }}<|end_of_text|>\n",
    "<|start_of_role|>assistant<|end_of_role|>",
)
_QWEN = ("<|im_end|>", "</s>"), ("<|im_start|>", "<image>")
_MARKS = ("<tool_call>", "</tool_call>", "<think>", "</think>")

FAMILIES = {
    "hermes": Family(_HERMES, *_QWEN, _MARKS),
    "spelt": Family(_HERMES, *_QWEN, (">\n", ">x", '>{"', "<t")),
    "thinking": Family(
        _chatml("<tool_call>\n" + _JSON + "}\n</tool_call>", "<think>\n"),
        _QWEN[0],
        (*_QWEN[1], "<tool_call>", "<think>", "</think>"),
    ),
    "xml": Family(_chatml(_XML), *_QWEN, _MARKS),
    "llama3": _llama(
        *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"),
        "{{ raise_exception('one call') if m.tool_calls[1] }}"
        + _calls(_JSON.replace('"arguments"', '"parameters"') + "}"),
        ("<|python_tag|>",),
        several=False,
    ),
    "llama4": _llama(
        *("<|header_start|>", "<|header_end|>", "<|eot|>", "<|eom|>"),
        "["
        + _calls(
            "{{ f.name }}({% for k, v in f.arguments | items %}{{ k }}={{ v | tojson"
            " | replace('null', 'None') | replace('true', 'True') }}"
            "{{ ', ' * (not loop.last) }}{% endfor %})",
            ", ",
        )
        + "]",
        ("<|python_start|>", "<|python_end|>"),
        several=True,
    ),
    "llama4-json": _llama(
        *("<|header_start|>", "<|header_end|>", "<|eot|>", "<|eom|>"),
        "<|python_start|><|python_end|>" + _calls(_JSON.replace('"arguments"', '"parameters"') + "}"),
        ("<|python_start|>", "<|python_end|>"),
        several=True,
    ),
    "deepseek3": _deepseek(
        "function<｜tool▁sep｜>{{ f.name }}\n```json\n{{ f.arguments | tojson }}\n```", "\n"
    ),
    "deepseek31": _deepseek("{{ f.name }}<｜tool▁sep｜>{{ f.arguments | tojson }}", ""),
    "kimi": Family(_KIMI, ("<|im_end|>",), tuple(re.findall(r"<\|\w+\|>", _KIMI))),
    "mistral-list": _mistral(
        "{% if m.tool_calls %}[TOOL_CALLS]["
        + _calls(_JSON + ', "id": "{{ call.id }}"}', ", ")
        + "]{% endif %}"
    ),
    "mistral-ids": _mistral(
        _calls("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}")
    ),
    "mistral-args": _mistral(_calls("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")),
    "harmony": Family(
        _turns(
            "<|start|>user<|message|>{{ m.content }}<|end|>",
            "{{ raise_exception('not both') if m.tool_calls and m.content and m.thinking }}"
            "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>"
            "{{ m.thinking }}<|end|>{% endif %}"
            "<|start|>assistant"
            + _calls(
                " to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
                "{{ f.arguments | tojson }}<|call|>"
            )
            + "{% if not m.tool_calls %}<|channel|>final<|message|>{{ m.content }}"
            "{{ '<|return|>' if loop.last else '<|end|>' }}{% endif %}",
            "<|start|>functions.{{ loop.previtem.tool_calls[0].function.name }}"
            "<|message|>{{ m.content }}<|end|>",
            "<|start|>assistant",
        ),
        ("<|return|>", "<|call|>"),
        ("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"),
        several=False,
    ),
    # A tool's result is inside the model's turn, which then goes on.
    "gemma": Family(
        _turns(
            "<|turn>user\n{{ m.content }}<turn|>\n",
            "{% if loop.previtem.role != 'tool' %}<|turn>model\n{% endif %}"
            "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}"
            + _calls("<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>")
            + "{% if not m.tool_calls %}{{ m.content }}<turn|>\n"
            "{% elif loop.last %}<|tool_response>{% endif %}",
            "<|tool_response>{{ m.content }}<tool_response|>",
            "{% if messages[-1].role != 'tool' %}<|turn>model\n{% endif %}",
            _GEMMA_VALUE,
        ),
        ("<turn|>", "<|tool_response>"),
        ("<|turn>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'),
    ),
    "glm45": _glm("\n", ""),
    "glm47": _glm("", "<think>"),
    "minimax": Family(
        _MINIMAX, ("[e~[",), ("]~b]",), ("<minimax:tool_call>", "</minimax:tool_call>", "<think>", "</think>")
    ),
    "dsml": Family(deepseek_v32.TEMPLATE, ("<｜end▁of▁sentence｜>",), (), (*_DSML_MARKS, "｜DSML｜")),
    "dsml-special": Family(deepseek_v32.TEMPLATE, ("<｜end▁of▁sentence｜>",), (*_DSML_MARKS, "｜DSML｜")),
    "lfm2": Family(_LFM2, _QWEN[0], (*_QWEN[1], "<|tool_call_start|>", "<|tool_call_end|>")),
    "nemotron": Family(_NEMOTRON, ("<SPECIAL_12>",), ("<SPECIAL_11>",)),
    "granite": Family(
        _GRANITE, ("<|end_of_text|>",), ("<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>")
    ),
    "own": Family(
        _chatml("<do>" + _JSON + "}</do>"),
        *_QWEN,
        response_template=json.dumps(
            {
                "start_anchor": "<|im_start|>assistant\n",
                "fields": {
                    "thinking": {"open": "<think>", "close": "</think>"},
                    "tool_calls": {
                        **{"open": "<do>", "close": "</do>", "repeats": True, "content": "json"},
                        "transform": {"type": "function", "function": "{content}"},
                    },
                    "content": {"close_pattern": r"\s*<\|im_end\|>"},
                },
            }
        ),
    ),
}


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": parameters},
    }


TOOLS = [
    tool(
        "get",
        ["city"],
        city={"type": "string"},
        days={"type": "integer", "minimum": 1},
        exact={"type": "boolean"},
        more={"type": "object"},
        zip={"type": "string"},
    ),
    tool("get_time"),
]
SELDOM = [pytest.mark.slow, pytest.mark.thorough]


WITH_OWN_TESTS = ["glm45", "glm47", "minimax", "dsml", "dsml-special", "lfm2", "nemotron", "granite"]
"""test_formats.py always runs these, so other tests seldom need to."""


def families(*usual):
    """Runs a test for every family. All but these are slow."""

    def marks(name):
        return [] if name in usual else SELDOM if name in WITH_OWN_TESTS else pytest.mark.slow

    return pytest.mark.parametrize("family", [pytest.param(name, marks=marks(name)) for name in FAMILIES])


def counts(usual, thorough):
    return pytest.mark.parametrize("count", [usual, pytest.param(thorough, marks=SELDOM)])


ASK = [{"role": "user", "content": "Hi"}]


@cache
def _tokenizer(family):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_byte_level_tokenizer(folder)
        fields = json.loads((folder / "tokenizer.json").read_text())
        for token in dict.fromkeys((*family.eos, *family.special, *family.ordinary)):
            if token not in fields["model"]["vocab"]:
                entry = {
                    "id": len(fields["model"]["vocab"]) + len(fields["added_tokens"]) - 2,
                    "content": token,
                }
                fields["added_tokens"].append(
                    fields["added_tokens"][0] | entry | {"special": token not in family.ordinary}
                )
        config = {"bos_token": "<s>", "eos_token": family.eos[0], "chat_template": family.template}
        config["response_template"] = json.loads(family.response_template or "null")
        (folder / "tokenizer.json").write_text(json.dumps(fields))
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        tokenizer = load_tokenizer(folder)
    eos_ids = tuple(encode(tokenizer, token)[0] for token in family.eos)
    return tokenizer, eos_ids, GrammarCompiler(tokenizer, tokenizer.vocab_size, eos_ids).compile


@dataclass(frozen=True)
class Speaker:
    family: Family

    def load(self, config):
        tokenizer, eos_ids, compile_grammar = _tokenizer(self.family)
        image = encode(tokenizer, "<image>")
        model = ToyModel(tokenizer.vocab_size, eos_ids[0]).load(config)
        return replace(
            model,
            tokenizer=tokenizer,
            compile_grammar=compile_grammar,
            vocabulary=replace(model.vocabulary, eos_token_ids=eos_ids),
            images=_Images(tokenizer, image[0]) if len(image) == 1 else None,
        )


class _Images:
    max_tokens = 4

    def __init__(self, tokenizer, placeholder):
        self._tokenizer, self._toy = tokenizer, ToyImages(placeholder, "")

    def lay_out(self, prompt, images, max_length):
        ids = tuple(self._tokenizer.encode(prompt)) if isinstance(prompt, str) else prompt
        return self._toy.lay_out(ids, images, max_length) if images else Layout(ids)


def speaker(family, **options):
    family = FAMILIES[family] if isinstance(family, str) else family
    return Engine(Speaker(family), **{"num_blocks": 512, **options})


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def saying(engine, script, **fields):
    """Parameters under which the engine says this text, or these ids, where its grammar lets it."""
    ids = encode(engine.tokenizer, script) if isinstance(script, str) else script

    def insist(output_ids, logits):
        return np.where(np.arange(len(logits)) == ids[len(output_ids)], 0, -np.inf)

    return SamplingParams(**{"max_tokens": len(ids), "logits_processors": [insist], **fields})


def reply(engine, prompt, params):
    return engine.generate(prompt, params)[0].outputs[0]


def calls_of(message):
    return [
        (call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())
    ]


def written(engine, message, messages=ASK, tools=TOOLS):
    """What the model would say for this message: the template's text for it, up to its first EOS."""
    render = engine.tokenizer.apply_chat_template
    prompt = render(messages, tools=tools, add_generation_prompt=True, tokenize=False)
    whole = render([*messages, message], tools=tools, tokenize=False)
    assert whole.startswith(prompt)
    if "<|observation|>" in engine.tokenizer.added_token_ids:  # GLM's template writes no EOS.
        whole += "<|observation|>" if message.get("tool_calls") else "<|user|>"
    return whole[len(prompt) :].rstrip("\n")


def calling(*calls, **fields):
    listed = [
        {"id": f"call0000{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed, **fields}
