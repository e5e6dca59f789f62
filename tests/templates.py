"""A small chat template of each kind that real models have."""

import re

from tests import tiny

OFFER = "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
TEXT = "{{ m.content or '' }}"
ARGUMENTS = "{{ c.function.arguments | tojson }}"
NAME = "{{ c.function.name }}"
VALUE = "{{ v if v is string else v | tojson }}"


def chatml(turn, head=OFFER, prompt=""):
    return (
        head + "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
        "{% if m.role == 'assistant' %}" + turn + "{% else %}{{ m.content }}{% endif %}"
        "<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\n' }}" + prompt + "{% endif %}"
    )


def calls(call, opening="", between="", closing=""):
    def text(one):
        return "{{ " + repr(one) + " }}"

    each = "{% for c in m.tool_calls %}" + call + "{% if not loop.last %}" + text(between)
    return (
        "{% if m.tool_calls %}"
        + text(opening)
        + each
        + "{% endif %}{% endfor %}"
        + text(closing)
        + "{% endif %}"
    )


def arguments(argument):
    return "{% for k, v in c.function.arguments.items() %}" + argument + "{% endfor %}"


def thought(opening, closing, field="reasoning_content"):
    return (
        "{% if m."
        + field
        + " %}"
        + opening
        + "{{ m."
        + field
        + " + "
        + repr(closing)
        + " }}{% endif %}"
    )


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


AS_JSON = '{"name": "' + NAME + '", "arguments": ' + ARGUMENTS + "}"
QUOTED = (
    "{% macro q(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k in v %}{{ k }}:{{ q(v[k]) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
    "{% elif v is iterable %}["
    "{% for one in v %}{{ q(one) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)

SOURCES = {
    "generic": tiny.CHATML,
    "hermes": chatml(
        thought("<think>", "</think>\n")
        + TEXT
        + calls("<tool_call>\n" + AS_JSON + "\n</tool_call>", between="\n"),
        prompt="{{ '<think>\n' if opens }}{{ '</think>\n\n' if closes }}",
    ),
    "mistral": chatml(
        calls(refusing("c.id | length != 9") + AS_JSON, "[TOOL_CALLS] [", ", ", "]")
        + "{{ m.content if not m.tool_calls }}"
    ),
    "llama3": chatml(
        calls(
            refusing("not loop.first") + '{"name": "' + NAME + '", "parameters": ' + ARGUMENTS + "}"
        )
        + "{{ m.content if not m.tool_calls }}"
    ),
    # Like Kimi's, it has the tool's name only in the call's id.
    "named": chatml(
        TEXT
        + calls(
            "<|call_begin|>{{ c.id }}<|args|>" + ARGUMENTS + "<|call_end|>",
            "<|calls_begin|>",
            "",
            "<|calls_end|>",
        )
    ),
    # The prompt opens its thinking, whose tags are several tokens.
    "tags": chatml(
        "<my:think>{{ m.reasoning_content or '' }}</my:think>\n"
        + TEXT
        + calls(
            "<tool_call>\n<function="
            + NAME
            + ">\n"
            + arguments("<parameter={{ k }}>\n" + VALUE + "\n</parameter>\n")
            + "</function>\n</tool_call>",
            between="\n",
        ),
        prompt="<my:think>{{ '</my:think>\n' if enable_thinking is false }}",
    ),
    "bare tags": chatml(
        TEXT
        + calls(
            "<tool_call>"
            + NAME
            + arguments("<key>{{ k }}</key><value>{{ v }}</value>")
            + "</tool_call>"
        )
    ),
    "typed tags": chatml(
        TEXT
        + calls(
            '<invoke name="'
            + NAME
            + '">'
            + arguments(
                '<arg name="{{ k }}" string="{{ (v is string) | tojson }}">' + VALUE + "</arg>"
            )
            + "</invoke>",
            "<|calls|>",
            "\n",
            "<|/calls|>",
        )
    ),
    "harmony": (
        OFFER
        + "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}"
        + refusing("m.content and m.thinking and m.tool_calls")
        + thought("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "thinking")
        + "{% if m.tool_calls %}{% set c = m.tool_calls[0] %}"
        "{% if m.content %}<|channel|>analysis<|message|>{{ m.content }}"
        "<|end|><|start|>assistant{% endif %}"
        "{{ ' to=functions.' }}"
        + NAME
        + "<|channel|>commentary <|constrain|>json<|message|>"
        + ARGUMENTS
        + "{% else %}<|channel|>final<|message|>{{ m.content }}{% endif %}<|im_end|>"
        "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    ),
    "gemma": chatml(
        thought("<|channel>thought\n", "\n<channel|>")
        + TEXT
        + calls("<|tool_call>call:" + NAME + "{{ q(c.function.arguments) }}<tool_call|>"),
        head=QUOTED + OFFER,
    ),
    "python": chatml(
        TEXT
        + calls(
            NAME
            + "("
            + arguments("{{ k }}={{ ([v] | string)[1:-1] }}{{ ', ' if not loop.last }}")
            + ")",
            "<|call_start|>[",
            ", ",
            "]<|call_end|>",
        )
    ),
    # It takes tools under another name, renders no calls, and only mentions its thinking.
    "granite": chatml(
        "{{ '' + m.content }}",
        head="{% if my_tools %}Reply with <|tool_call|> to use {{ my_tools | tojson }}.{% endif %}"
        "{% for d in documents or [] %}{{ d.text }}{% endfor %}Think between [THINK] and [/THINK].",
    ),
}


def tokenizer_of(kind, source=None):
    """Tags with a bar or in capitals are control tokens, and some others are ordinary ones."""
    source = source or SOURCES[kind]
    tokenizer = tiny.byte_level_tokenizer(source)
    controls = re.findall(r"<\|[\w/]+\|?>|<\w+\|>|\[/?[A-Z_]+\]", source)
    tokenizer.add_tokens(controls + ["<|python_tag|>"] * (kind == "llama3"), special_tokens=True)
    tokenizer.add_tokens(re.findall("</?(?:tool_call|think)>", source))
    return tokenizer
