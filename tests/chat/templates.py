"""A small template for each shape of chat format, and toys that speak it."""

import tiny


def chatml(answer, ending="", before=""):
    """`answer` renders an assistant's message `m`, and `ending` ends the generation prompt."""
    return (
        before + "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'assistant' %}" + answer + "{% else %}{{ m.content }}{% endif %}"
        "<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}" + ending + "{% endif %}"
    )


# Reasoning and answer are messages of their own, and the generation prompt stops before either.
CHANNELS = (
    "{% if reasoning_effort is defined %}Effort: {{ reasoning_effort }}{% endif %}"
    "{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "{% endif %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last else '<|end|>' }}"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
_BLOCK = "<think>\n{{ m.reasoning_content or '' }}\n</think>\n\n{{ m.content }}"
# The switch closes an empty block.
BLOCK = chatml(_BLOCK, "{% if not enable_thinking %}<think>\n\n</think>\n\n{% endif %}")
# The generation prompt opens a block, whatever it is told.
ALWAYS = chatml(_BLOCK, "<think>\n")
# The switch has another name, and reasoning is never shown.
SWITCHED = chatml("</think>{{ m.content }}", "{{ '<think>' if thinking else '</think>' }}")
# Markers of several tokens.
SEVERAL = chatml(
    "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}{{ m.content }}"
)
# Markers that are no tokens of their own.
PLAIN = chatml(
    "{% if m.reasoning %}<mull>{{ m.reasoning }}</mull>\n{% endif %}{{ m.content }}",
    "{% if deep_reasoning %}<mull>{% endif %}",
)
# The switch is a level of effort, and only changes the start of the chat.
EFFORT = chatml(
    "{% if m.reasoning %}[THINK]{{ m.reasoning }}[/THINK]{% endif %}{{ m.content }}",
    before="{% set level = reasoning_effort | default('none') %}"
    "{% if level not in ['none', 'high'] %}{{ raise_exception('no such effort') }}{% endif %}"
    "Effort: {{ level }}",
)
# A finished answer has a header, and none of the block with which the generation prompt ends.
_HEADED = "<|message|>{{ m.content }}"
HEADED = {
    "switched": chatml(_HEADED, "{% if not enable_thinking %}<think></think>{% endif %}"),
    "open or empty": chatml(_HEADED, "<think>{% if not enable_thinking %}</think>{% endif %}"),
    "always empty": chatml(_HEADED, "<think></think>"),
    "shown": chatml(
        "{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}" + _HEADED,
        "<think></think>",
    ),
}
# A space before the answer.
SPACED = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content }}<end>{% endif %}{% endfor %}"
)
TOOLS = chatml(
    "{{ m.content }}{% for call in m.tool_calls or [] %}<call>{{ call.function.name }}"
    "{% for key, value in call.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}"
    "</call>{% endfor %}",
    before="{% for tool in tools or [] %}{{ tool.function.description }}{% endfor %}",
)


def with_calls(each, before="", after=""):
    """`each` renders the call of a function `f`. The template lists its tools."""
    calls = "{% for call in m.tool_calls %}{% set f = call.function %}" + each + "{% endfor %}"
    return chatml(
        "{{ m.content or '' }}{% if m.tool_calls %}" + before + calls + after + "{% endif %}",
        before="{% for tool in tools or [] %}{{ tool.function | tojson }}\n{% endfor %}",
    )


def _members(member):
    return "{% for key, value in f.arguments.items() %}" + member + "{% endfor %}"


_BARE = "{{ value if value is string else value | tojson }}"
_COMMA = "{{ ', ' if not loop.last }}"
_OWN_QUOTES = (
    "{% macro show(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v | dictsort %}{{ k }}:{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
# A template for each way to write a call.
CALLS = {
    "json": with_calls(
        "{{ '\\n' if m.content or not loop.first }}<call>\n"
        '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</call>'
    ),
    "bare json": with_calls(
        "{{ raise_exception('one call only') if not loop.first }}"
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    ),
    "xml": with_calls(
        "<call>\n<function={{ f.name }}>\n"
        + _members("<parameter={{ key }}>\n" + _BARE + "\n</parameter>\n")
        + "</function>\n</call>"
    ),
    "control tokens": with_calls(
        "<call>{{ f.name }}" + _members("<key>{{ key }}</key>" + _BARE + "</value>") + "</call>"
    ),
    "python": with_calls(
        "{{ f.name }}(" + _members("{{ key }}={{ '%r' % (value,) }}" + _COMMA) + ")" + _COMMA,
        "<call>[",
        "]</call>",
    ),
    "own quotes": _OWN_QUOTES + with_calls("<call>{{ f.name }}{{ show(f.arguments) }}</call>"),
    # A call stands in place of the header of an answer.
    "header": chatml(
        "{% for call in m.tool_calls or [] %}to={{ call.function.name }}<|message|>"
        "{{ call.function.arguments | tojson }}{{ '<|end|>' if not loop.last }}"
        "{% else %}<|channel|>final<|message|>{{ m.content }}{% endfor %}"
    ),
}

REASONING = {
    "channels": CHANNELS,
    "block": BLOCK,
    "always": ALWAYS,
    "switched": SWITCHED,
    "several": SEVERAL,
    "plain": PLAIN,
    "effort": EFFORT,
}
_CONTROL = [
    *["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<|channel>", "<channel|>", "[THINK]"],
    *["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "[/THINK]"],
    *["[INST]", "[/INST]", "<call>", "</call>", "<key>", "</key>", "</value>", "<|q|>"],
]


def control_in(template):
    return [name for name in _CONTROL if name in template]


def toy(template, table, **settings):
    return tiny.toy(table, control=control_in(template), chat_template=template, **settings)


def tokenizer_for(template):
    tokenizer = tiny.byte_tokenizer(template)
    tokenizer.add_tokens(control_in(template), special_tokens=True)
    return tokenizer


def random_model(template, **settings):
    return tiny.model(tokenizer=tokenizer_for(template), **settings)


def actor(template, replies, **settings):
    """It gives one of the `replies`, which are texts with their odds or a function of the chat."""
    script = tiny.replying("<|im_start|>assistant\n", replies)
    return tiny.actor(script, tokenizer_for(template), **settings)
