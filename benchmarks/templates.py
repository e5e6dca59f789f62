"""Checks a folder of real chat templates: python benchmarks/templates.py FOLDER

For each, the prompts must be transformers' own. Its renderings of replies must pass the engine's
masks token by token, and be parsed back, whole and cut at every byte. No weights are needed: the
tokenizer is a stand-in of bytes, with one token for each tag in the template.
"""

import json
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import AutoTokenizer, TokenizersBackend

from tokenlift.engine.constraints.grammar import Matchers
from tokenlift.frontend.grammar_check import check
from tokenlift.models.checkpoint.tokenizer_files import load_tokenizer
from tokenlift.text.chat import TemplateRefusal, load_template
from tokenlift.text.detokenizer import Detokenizer
from tokenlift.text.reply.format import Call
from tokenlift.text.reply.grammar import calls_grammar
from tokenlift.text.reply.parser import Parsed, ReplyParser
from tokenlift.text.reply.shape import ReplyShape
from tokenlift.text.reply.tools import make_tool
from tokenlift.text.template.turns import common_start
from tokenlift.text.tokenizer import Tokenizer

_TAG = re.compile(r"""<\|"\|>|\[e~\[|<[^<>\s'"{}=,()%]{2,40}>|\[/?[A-Z][A-Z_]{2,}\]""")
_SPECIAL = re.compile(r"^<[|\uff5c]|\|>$|^\[")
# The tokens that these models' generation configs stop at.
_EOS = re.compile(
    r"</s>|\[e~\[|<turn\|>|<\|tool_response>|<(seed:eos|SPECIAL_12|end_of_turn|end_of_sentence)>"
    r"|<[|\uff5c](im_end|eo[mt]_id|eot|return|calls?|END_OF_TURN_TOKEN|end.of.sentence|end_of_text"
    r"|end_of_msg|hy_eos:\w+|content_model_end_sampling|role_end|ifm\|im_end)[|\uff5c]>"
)


def _tool(name: str, **properties: dict[str, Any]) -> dict[str, Any]:
    described = {key: {**one, "description": f"The {key}."} for key, one in properties.items()}
    parameters = {"type": "object", "properties": described, "required": [next(iter(properties))]}
    function = {"name": name, "description": f"It does {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


_STOP = {"type": "object", "properties": {"at": {"type": "string"}, "late": {"type": "boolean"}}}
_TOOLS = [
    _tool("forecast", city={"type": "string"}, days={"type": "integer"}, hot={"type": "boolean"}),
    _tool("forecast_route", note={"type": "string"}, stops={"type": "array", "items": _STOP}),
]
_FIRST = Call("forecast", {"days": 3, "city": "São Paulo 🌧", "hot": False})
_SECOND = Call("forecast_route", {"note": "42", "stops": [{"late": True, "at": "x < {y}, z"}]})
_QUESTION = {"role": "user", "content": "Will it rain?"}
_TEXT, _THOUGHT = "Yes: 雨, if a < b.", "Let me see.\n\nIt may: 雨."


class Failure(Exception):
    pass


class Case:
    def __init__(self, source: str, folder: Path) -> None:
        pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Backend(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        tags = sorted({"<s>", "</s>", *_TAG.findall(source)})
        backend.add_special_tokens([tag for tag in tags if _SPECIAL.search(tag) or _EOS.match(tag)])
        backend.add_tokens([tag for tag in tags if backend.token_to_id(tag) is None])
        TokenizersBackend(  # type: ignore[no-untyped-call]
            tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source
        ).save_pretrained(folder)
        self.theirs: Any = AutoTokenizer.from_pretrained(folder)
        self.tokenizer = Tokenizer(load_tokenizer(folder), size := len(self.theirs))
        eos = {backend.get_vocab()[tag] for tag in tags if _EOS.fullmatch(tag)}
        template = load_template(self.tokenizer, None, eos)
        assert template
        self.template, self.variant = template, template.variant(has_tools=True)
        self.stop_tokens = sorted(eos | template.end_tokens)
        self.matchers = Matchers(self.tokenizer, size)
        self.checked: list[str] = []

    def render(self, messages: list[Any], is_prompt: bool, **variables: Any) -> str | None:
        try:
            return str(
                self.theirs.apply_chat_template(
                    messages, add_generation_prompt=is_prompt, tokenize=False, **variables
                )
            )
        except Exception:
            return None

    def reply(self, text: str | None, *calls: Call, thought: str = "") -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": text}
        if thought:
            message |= dict.fromkeys(["reasoning_content", "reasoning", "tool_plan"], thought)
        for index, call in enumerate(calls):
            is_named = self.variant.traits.call_ids == "name_and_index"
            name = f"functions.{call.name}:{index}" if is_named else f"abcdefgh{index}"
            made = {"id": name, "type": "function", "function": call._asdict()}
            message.setdefault("tool_calls", []).append(made)
        return message

    def check_prompts(self) -> None:
        """Where transformers' prompt has all that was sent, ours is the same. Ours always has."""
        system = {"role": "system", "content": "Be brief."}
        conversations: list[tuple[list[Any], dict[str, Any], list[str]]] = [
            ([_QUESTION], {}, []),
            ([_QUESTION], {"enable_thinking": False}, []),
            ([system, _QUESTION, self.reply(_TEXT), _QUESTION], {}, ["Be brief.", _TEXT]),
            ([_QUESTION, {"role": "user", "content": "Today?"}], {}, ["Today?"]),
            ([system, _QUESTION], {"tools": _TOOLS}, ["It does forecast_route."]),
        ]
        if self.variant.traits.shows_documents:
            conversations.append(([_QUESTION], {"documents": [{"text": "Drizzle."}]}, ["Drizzle."]))
        for text, calls in [(None, [_FIRST]), ("I look.", [_FIRST, _SECOND])]:
            turn = self.reply(text, *calls, thought=_THOUGHT)
            results = [
                {"role": "tool", "tool_call_id": call["id"], "content": f"Result {index}"}
                for index, call in enumerate(turn["tool_calls"])
            ]
            words = ["It does forecast_route.", "Paulo", *(one["content"] for one in results)]
            words += ["{y}", text] if text else []
            traits = self.variant.traits
            # A template that knows of thinking decides for itself how much of it to keep.
            decides = traits.reasoning_field or re.search(r"split\(.</think>", self.variant.source)
            words += ["It may"] * bool(self.variant.format.thought and not decides)
            variables = {"tools": _TOOLS, **traits.thinking_on}
            conversations.append(([_QUESTION, turn, *results], variables, words))
        for messages, variables, words in conversations:
            if "tools" in variables and self.variant.flaw:
                continue
            theirs = self.render(messages, True, **variables)
            others = {key: value for key, value in variables.items() if key != "tools"}
            try:
                tokens = self.template.encode(messages, others, tools=variables.get("tools", ()))
            except TemplateRefusal as refusal:
                if theirs is None:
                    self.checked.append("refuses as transformers does")
                    continue
                raise Failure(f"a prompt is refused: {refusal}") from None
            ours = self.tokenizer.vocabulary.decode(tokens)
            if lost := [word for word in words if word not in ours]:
                raise Failure(f"a prompt loses {lost}")
            is_whole = theirs and all(word in theirs for word in words)
            is_null_shown = theirs and theirs.count("None") > ours.count("None")
            if is_whole and not is_null_shown and tokens != self._tokens(str(theirs)):
                at = len(common_start(ours, str(theirs)))
                raise Failure(f"a prompt has {ours[at:][:60]!r} for {str(theirs)[at:][:60]!r}")

    def check_replies(self) -> None:
        for name, prompt, written, expected in self._replies():
            form = self.variant.format
            tools = [make_tool(t["function"]["name"], t["function"]["parameters"]) for t in _TOOLS]
            shape = ReplyShape(form, form.position_after(prompt), tuple(tools))
            data = self._through_masks(shape, written, name)
            cuts = [[data[:at], data[at:]] for at in range(len(data) + 1)]
            for pieces in [*cuts, [data[at : at + 1] for at in range(len(data))]]:
                if (found := _parse(shape, pieces)) != expected:
                    raise Failure(f"{name}: {written!r} is read as {found}")
            self.checked.append(name)

    def _replies(self) -> Iterator[tuple[str, str, str, tuple[str, str, list[Call]]]]:
        """Each with its prompt, what the model writes, and what that means."""
        traits, form = self.variant.traits, self.variant.format
        assert form.calls
        for name, text, calls, thought in [
            ("answer", _TEXT, [], ""),
            ("call", None, [_FIRST], ""),
            ("nested call", None, [_SECOND], ""),
            ("parallel calls", None, [_FIRST, _SECOND], ""),
            ("thought", _TEXT, [], _THOUGHT),
            ("thought and call", None, [_FIRST], _THOUGHT),
        ]:
            message = self.reply(text, *calls, thought=thought)
            if traits.needs_reasoning:
                message.setdefault("reasoning_content", "")
            for call in message.get("tool_calls", []) if traits.takes_arguments_as_text else []:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            if traits.content_of_calls == "empty" or not traits.shows_calls:
                message["content"] = text or ""
            options = {"tools": _TOOLS, **traits.thinking_on}
            whole = self.render([_QUESTION, message], False, **options) or ""
            prompt = self.render([_QUESTION], True, **options) or ""
            whole, prompt = (one.rpartition(_QUESTION["content"])[2] for one in (whole, prompt))
            is_shown = all(call.name in whole for call in calls) and thought in whole
            if whole and is_shown:
                start = prompt if whole.startswith(prompt) else common_start(prompt, whole)
                if thought and whole[len(start) :].startswith(thought):
                    start, whole = prompt, prompt + whole[len(start) :]  # only the prompt opens it
                if (
                    text
                    and not thought
                    and form.position_after(start) == "in_thought"
                    and form.thought
                    and form.thought.closing not in whole
                ):
                    continue  # the template takes a last message for the start of a thought
                yield name, start, whole[len(start) :], (thought, text or "", calls)
            elif not thought and not traits.shows_calls:  # it shows none, so take the format's own
                closed = f"\n{form.thought.closing}" if form.thought else ""
                is_open = form.position_after(prompt) == "in_thought"
                written = closed * is_open + form.calls.write(calls)
                yield f"{name} (not rendered)", prompt, written, ("", "", calls)
            elif text and form.thought and not traits.reasoning_field:
                is_open = form.position_after(prompt) == "in_thought"
                written = f"{form.thought.opening * (not is_open)}{thought}{form.thought.closing}"
                if form.position_after(prompt) != "after_thought":
                    yield f"{name} (not rendered)", prompt, written + text, (thought, text, [])

    def _through_masks(self, shape: ReplyShape, written: str, name: str) -> bytes:
        """The bytes that the Ingress would get."""
        grammar = self.matchers.new(check("lark", *calls_grammar(shape)), self.stop_tokens)
        data = b""
        for token in [*self._tokens(written), self.stop_tokens[0]]:
            is_allowed = next(grammar.masks([]))[token // 8] >> token % 8 & 1
            if not is_allowed:
                raise Failure(f"{name}: {written!r} is masked after {data[-40:]!r}")
            if token in self.stop_tokens:
                break
            grammar.advance(token)
            data += self.tokenizer.vocabulary.bytes_of[token]
            if grammar.is_complete:
                break
        return data

    def _tokens(self, text: str) -> list[int]:
        return list(self.theirs.encode(text, add_special_tokens=False))


def _parse(shape: ReplyShape, pieces: list[bytes]) -> tuple[str, str, list[Call]]:
    parser, stream, whole = ReplyParser(shape), Detokenizer(), Parsed()
    for index, piece in enumerate(pieces, 1):
        whole.extend(parser.push(stream.push(piece), is_last=index == len(pieces)))
    try:
        calls = [Call(str(one.name), json.loads(one.arguments)) for one in whole.calls]
    except ValueError:
        raise Failure(f"these arguments are no JSON: {whole.calls}") from None
    return whole.reasoning.strip(), whole.content.strip(), calls


def verdict_on(source: str) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        case = Case(source, Path(folder))
    calling = [_QUESTION, case.reply("", _FIRST)]
    if case.render([_QUESTION], True, tools=_TOOLS) is None:
        return "not rendered", "transformers fails on a question"
    try:
        case.check_prompts()
        if case.variant.flaw and case.render(calling, False, tools=_TOOLS) is None:
            return "not rendered", "transformers fails on a call, and tools are refused"
        if case.variant.flaw:
            return "refused", case.variant.flaw
        case.check_replies()
    except Failure as failure:
        return "FAILED", str(failure)
    return "passed", f"{case.variant.format.name}: {', '.join(dict.fromkeys(case.checked))}"


def main(folder: Path) -> int:
    counts = Counter[str]()
    for file in sorted(folder.glob("*.jinja")):
        verdict, details = verdict_on(file.read_text(encoding="utf-8"))
        counts[verdict] += 1
        print(f"{verdict:<13}{file.stem:<50}{details}", flush=True)
    num_rendered = counts.total() - counts["not rendered"]
    print(f"{counts['passed']} of {num_rendered} that transformers renders pass: {dict(counts)}")
    return 1 if counts["FAILED"] or not counts["passed"] else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
