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
    *["[INST]", "[/INST]"],
]


def control_in(template):
    return [name for name in _CONTROL if name in template]


def toy(template, table, **settings):
    return tiny.toy(table, control=control_in(template), chat_template=template, **settings)


def random_model(template, **settings):
    tokenizer = tiny.byte_tokenizer(template)
    tokenizer.add_tokens(control_in(template), special_tokens=True)
    return tiny.model(tokenizer=tokenizer, **settings)
