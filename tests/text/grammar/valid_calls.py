"""Tools shaped like those that MCP servers list, valid arguments for them, and how models write these."""

import json

from hypothesis import strategies as st

NAMES = ["get", "get-time", "files/read", "a.b"]
KEYS = ["path", "repo", "repo_id", "name", "Content-Type", "größe", "$top", "type"]
TEXTS = [
    "",
    "a",
    "90210",
    "null",
    "[1]",
    "a/b.txt",
    'say "hi"',
    "it's",
    "x\\y",
    "a\n  b\t",
    " é 😀 ",
    "<b>&\x7f",
]
ANYTHING = [None, True, -3, 2.5e-07, "a", [], [1, "é"], {"k": {"x": None}}]
SCALARS = [
    ({"type": "string"}, TEXTS),
    ({"type": "string", "minLength": 1, "maxLength": 3}, ["a", "é😀/", '"\n\\']),
    ({"type": "string", "pattern": r"^\w+/[^ ]{1,3}$"}, ["é1/a", 'ab/"/']),
    ({"type": "string", "pattern": "^(?!x).", "maxLength": 9}, ["ax"]),
    ({"type": "string", "format": "date-time"}, ["2024-02-29t23:59:59.5z"]),
    ({"type": "string", "format": "uri"}, ["mailto:a@b.example", "https://[::1]/é"]),
    (
        {"enum": ["open", "in/out", "é😀", "it's", 10, 0.5, None]},
        ["open", "in/out", "é😀", "it's", 10, 0.5, None],
    ),
    ({"type": "number"}, [0, -1.5, 1e-07, 1.25e300, 10**30]),
    ({"type": "number", "minimum": 1, "maximum": 100}, [1, 30, 99.5, 100.0]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, [2.5e-05, 0.75, 1]),
    ({"type": "integer", "minimum": 10}, [10, 1500, 2000.0]),
    ({"type": "integer", "multipleOf": 5}, [-15, 1000]),
    ({"type": "number", "multipleOf": 0.25}, [0.75]),
    ({"type": "boolean"}, [True, False]),
    ({"type": ["integer", "null"], "not": {"const": 2}}, [None, 7]),
    ({}, ANYTHING),
]


@st.composite
def values(draw, depth):
    """A schema, and a value that meets it."""
    kind = draw(st.sampled_from(["scalar"] * 3 + ["array", "object", "union"] * bool(depth)))
    if kind == "scalar":
        schema, examples = draw(st.sampled_from(SCALARS))
        return schema, draw(st.sampled_from(examples))
    if kind == "object":
        return draw(objects(depth - 1, is_open=True))
    schema, value = draw(values(depth - 1))
    if kind == "array":
        count = draw(st.integers(0, 2))
        return {"type": "array", "items": schema, "uniqueItems": count < 2}, [value] * count
    # No value has this key, so the branches never both hold, though nothing shows it.
    other = {"type": "object", "required": ["absent"]}
    return {draw(st.sampled_from(["anyOf", "oneOf"])): draw(st.permutations([schema, other]))}, value


@st.composite
def objects(draw, depth=2, is_open=False):
    """Unless it `is_open` by default, an object has other properties only where its schema says so."""
    members = {
        key: draw(values(depth)) for key in draw(st.lists(st.sampled_from(KEYS), max_size=4, unique=True))
    }
    value = {key: member for key, (_, member) in members.items() if draw(st.integers(0, 3))}
    schema = {
        "type": "object",
        "properties": {key: inner for key, (inner, _) in members.items()},
        "required": [key for key in value if draw(st.booleans())],
    }
    others = [
        ({}, {"x-1": None} if is_open else {}),
        ({"additionalProperties": False}, {}),
        ({"additionalProperties": {"type": "integer"}, "maxProperties": len(value) + 2}, {"pat": 1, "é": 2}),
        ({"patternProperties": {"^x-": {"type": "boolean"}}, "minProperties": len(value) + 1}, {"x-é": True}),
    ]
    keywords, extra = draw(st.sampled_from(others))
    return schema | keywords, dict(draw(st.permutations(list((value | extra).items()))))


class Hand:
    """Writes values with one model's habits, which `rng` chooses."""

    def __init__(self, rng):
        self.rng = rng
        self.indent = rng.choice([None, None, 2, 4])
        self.comma, self.colon = rng.choice([(", ", ": "), (",", ":"), (" , ", " : ")])

    def joined(self, opening, items, closing, depth=0, trailing=""):
        if self.indent is None or not items:
            return opening + self.comma.join(items) + trailing + closing
        outer, inner = ("\n" + " " * self.indent * level for level in (depth, depth + 1))
        return opening + inner + f",{inner}".join(items) + trailing + outer + closing

    def number(self, value):
        scientific = f"{value:.6e}"
        forms = [repr(value), scientific, scientific.replace("000000e+0", "0E").replace(".0E", "E")]
        return self.rng.choice([form for form in forms if json.loads(form) == value])

    def string(self, value):
        text = json.dumps(value, ensure_ascii=self.rng.random() < 0.5)
        return self.rng.choice([text, text.replace("/", r"\/").replace("<", r"\u003C")])

    def value(self, value, depth, string, word, key=None, brackets=("[]",)):
        def inner(item):
            return self.value(item, depth + 1, string, word, key, brackets)

        if isinstance(value, dict):
            members = [(key or string)(name) + self.colon + inner(item) for name, item in value.items()]
            return self.joined("{", members, "}", depth)
        if isinstance(value, list):
            opening, closing = self.rng.choice(brackets)
            trailing = "," if opening == "(" and len(value) == 1 else ""
            return self.joined(opening, list(map(inner, value)), closing, depth, trailing)
        if isinstance(value, str):
            return string(value)
        return word(value) if value is None or isinstance(value, bool) else self.number(value)

    def json(self, value):
        return self.value(value, 0, self.string, json.dumps)

    def python(self, value):
        def string(text):
            return self.rng.choice([repr(text), ascii(text), json.dumps(text, ensure_ascii=False)])

        return self.value(value, 0, string, repr, brackets=("[]", "()"))

    def call_object(self, name, arguments, key="arguments"):
        members = [("name", name), (key, arguments)]
        return self.json(dict(self.rng.sample(members, 2)))

    def keywords(self, name, arguments):
        members = [
            f"{key}{self.rng.choice(['=', ' = '])}{self.python(item)}" for key, item in arguments.items()
        ]
        return self.joined(f"{name}(", members, ")", trailing=self.rng.choice(["", ","]) if members else "")

    def gemma(self, arguments):
        def string(text):
            return f'<|"|>{text}<|"|>'

        return self.value(arguments, 0, string, json.dumps, lambda key: self.rng.choice([key, string(key)]))

    def tags(self, arguments, form="<parameter={key}>\n{text}\n</parameter>"):
        def tag(key, value):
            is_text = isinstance(value, str)
            writers = [self.json] if "{is_text}" in form else [self.json, self.python]
            text = value if is_text else self.rng.choice(writers)(value)
            return form.format(key=key, text=text, is_text=json.dumps(is_text))

        gap = self.rng.choice(["\n", "\n\n", "\n  "])
        return "".join(tag(key, item) + gap for key, item in arguments.items())

    def call(self, family, name, arguments):
        """The text of one call, without the token that ends the turn."""
        gap = self.rng.choice(["", " ", "\n", "\n\n"])
        match family:
            case "hermes" | "spelt":
                return f"<tool_call>{gap}{self.call_object(name, arguments)}{gap}</tool_call>"
            case "llama3":
                return f"<|python_tag|>{self.call_object(name, arguments, 'parameters')}"
            case "llama4-json":
                return f'{{"name": "{name}", "parameters": {self.json(arguments)}}}'
            case "mistral-list":
                return f"[TOOL_CALLS]{gap}[{self.call_object(name, arguments)}{gap}]"
            case "mistral-args":
                return f"[TOOL_CALLS]{name}[ARGS]{self.json(arguments)}"
            case "harmony":
                return f"<|channel|>commentary to=functions.{name} json<|message|>{self.json(arguments)}"
            case "llama4":
                return f"[{self.keywords(name, arguments)}{gap}]"
            case "gemma":
                return f"<|tool_call>call:{name}{self.gemma(arguments)}<tool_call|>"
            case "xml":
                return (
                    f"<tool_call>{gap}<function={name}>\n{self.tags(arguments)}</function>{gap}</tool_call>"
                )
            case "glm45" | "glm47":
                tags = self.tags(arguments, f"<arg_key>{{key}}</arg_key>{gap}<arg_value>{{text}}</arg_value>")
                return f"<tool_call>{name}{gap}{tags}</tool_call>"
            case "minimax":
                tags = self.tags(arguments, '<parameter name="{key}">{text}</parameter>')
                invoke = f'<invoke name="{name}">{gap}{tags}</invoke>'
                return f"<minimax:tool_call>{gap}{invoke}{gap}</minimax:tool_call>"
            case "dsml" | "dsml-special":
                form = '<｜DSML｜parameter name="{key}" string="{is_text}">{text}</｜DSML｜parameter>'
                invoke = f'<｜DSML｜invoke name="{name}">{gap}{self.tags(arguments, form)}</｜DSML｜invoke>'
                return f"<｜DSML｜function_calls>{gap}{invoke}{gap}</｜DSML｜function_calls>"
            case "lfm2":
                return f"<|tool_call_start|>{gap}[{self.keywords(name, arguments)}]{gap}<|tool_call_end|>"
            case "nemotron":
                return f"<TOOLCALL>{gap}[{self.call_object(name, arguments)}]{gap}</TOOLCALL>"
            case "granite":
                return f"<|tool_call|>{gap}[{gap}{self.call_object(name, arguments)}{gap}]"
            case "deepseek3":
                inside = f"function<｜tool▁sep｜>{name}\n```json\n{self.json(arguments)}\n```"
            case "deepseek31":
                inside = f"{name}<｜tool▁sep｜>{self.json(arguments)}"
            case "kimi":
                inside = f"functions.{name}:0<|tool_call_argument_begin|>{self.json(arguments)}"
                section = f"{gap}<|tool_call_begin|>{inside}<|tool_call_end|>{gap}"
                return f"<|tool_calls_section_begin|>{section}<|tool_calls_section_end|>"
        return f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{inside}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
