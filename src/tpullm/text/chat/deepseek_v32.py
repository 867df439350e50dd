"""A chat template for DeepSeek V3.2, whose checkpoint has a Python script in place of one."""

# These are the words that the model was trained on.
_BEFORE_TOOLS = (
    "## Tools\n\nYou have access to a set of tools you can use to answer the user's question.\n"
    'You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part of '
    "your reply to the user:\n"
    '<｜DSML｜function_calls>\n<｜DSML｜invoke name="$FUNCTION_NAME">\n'
    '<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>\n'
    '...\n</｜DSML｜invoke>\n<｜DSML｜invoke name="$FUNCTION_NAME2">\n...\n</｜DSML｜invoke>\n'
    "</｜DSML｜function_calls>\n\n"
    "String and scalar parameters should be specified as is without any escaping or quotes, while lists and "
    'objects should use JSON format. The "string" attribute should be set to "true" for string type '
    'parameters and "false" for other types (numbers, booleans, arrays, objects).\n\n'
    "If the thinking_mode is enabled, then after function results you should strongly consider outputting a "
    "thinking block. Here is an example:\n\n"
    "<｜DSML｜function_calls>\n...\n</｜DSML｜function_calls>\n\n"
    "<function_results>\n...\n</function_results>\n\n<think>...thinking about results</think>\n\n"
    "Here are the functions available in JSONSchema format:\n<functions>\n"
)

_TURNS = r"""
{%- set reasons = thinking | default(enable_thinking) | default(false) -%}
{%- set ns = namespace(last_user=-1) -%}
{%- for message in messages -%}
  {%- if message.role == "user" %}{% set ns.last_user = loop.index0 %}{% endif -%}
{%- endfor -%}

{%- macro listing() -%}
  {{ "\n\n" + before_tools }}
  {%- for tool in tools %}{{ tool.function | tojson + "\n" }}{% endfor -%}
  {{ "</functions>\n" }}
{%- endmacro -%}

{%- macro invocation(function) -%}
  {{ '<｜DSML｜invoke name="' + function.name + '">\n' }}
  {%- for key, value in function.arguments | items -%}
    <｜DSML｜parameter name="{{ key }}" string="{{ (value is string) | tojson }}">
    {{- value if value is string else value | tojson -}}
    </｜DSML｜parameter>{{ "\n" if not loop.last }}
  {%- endfor -%}
  {{ "\n</｜DSML｜invoke>\n" }}
{%- endmacro -%}

<｜begin▁of▁sentence｜>
{{- listing() if tools and messages[0].role != "system" }}
{%- for message in messages -%}
  {#- Reasoning is kept only since the last user's message. -#}
  {%- set in_reasoning = reasons and loop.index0 >= ns.last_user -%}
  {%- set opens_turn = add_generation_prompt or not loop.last -%}
  {%- set mark = "<think>" if in_reasoning else "</think>" -%}
  {%- if message.role == "system" -%}
    {{ message.content }}{{ listing() if tools and loop.first }}
    {{- "<｜Assistant｜>" + mark if loop.last and add_generation_prompt }}
  {%- elif message.role == "user" -%}
    <｜User｜>{{ message.content }}{{ "<｜Assistant｜>" + mark if opens_turn }}
  {%- elif message.role == "assistant" -%}
    {%- if in_reasoning %}{{ message.reasoning_content }}</think>{% endif -%}
    {{ message.content }}
    {%- if message.tool_calls -%}
      {{ "\n\n<｜DSML｜function_calls>\n" }}
      {%- for call in message.tool_calls %}{{ invocation(call.function or call) }}{% endfor -%}
      </｜DSML｜function_calls>
    {%- endif -%}
    <｜end▁of▁sentence｜>
    {{- "<｜Assistant｜>" + mark if loop.last and add_generation_prompt }}
  {%- elif message.role == "tool" -%}
    {{ "\n\n<function_results>" if loop.first or loop.previtem.role != "tool" }}
    {{- "\n<result>" + message.content + "</result>" }}
    {%- if loop.last or loop.nextitem.role != "tool" -%}
      {{ "\n</function_results>" }}{{ "\n\n" + mark if opens_turn }}
    {%- endif -%}
  {%- endif -%}
{%- endfor -%}
"""

TEMPLATE = "{% set before_tools %}" + _BEFORE_TOOLS + "{% endset %}" + _TURNS
