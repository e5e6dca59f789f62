import json
from functools import cache

import pytest
from transformers import AutoTokenizer

from tests import templates
from tokenlift.engine.constraints.grammar import Matchers
from tokenlift.frontend.grammar_check import check
from tokenlift.models.checkpoint.tokenizer_files import load_tokenizer
from tokenlift.text.chat import load_template
from tokenlift.text.reply.format import Call
from tokenlift.text.reply.grammar import calls_grammar
from tokenlift.text.reply.parser import Parsed, ReplyParser
from tokenlift.text.reply.shape import ReplyShape
from tokenlift.text.tokenizer import Tokenizer

STOP = 2


class Model:
    """A template with its tokenizer, as an Ingress and a Decoder have them."""

    def __init__(self, folder):
        self.theirs = AutoTokenizer.from_pretrained(folder)
        self.tokenizer = Tokenizer(load_tokenizer(folder), len(self.theirs))
        self.template = load_template(self.tokenizer, None)
        self.variant = self.template.variant(has_tools=True)
        self.format = self.variant.format
        self._matchers = Matchers(self.tokenizer, len(self.theirs))

    def prompt(self, messages, tools=(), **variables):
        return self.theirs.decode(self.template.encode(messages, variables, tools=tools))

    def shape(self, tools, **options):
        position = self.format.position_after(self.prompt([{"role": "user", "content": "Hi"}]))
        return ReplyShape(self.format, options.pop("position", position), tuple(tools), **options)

    def grammar(self, shape, answer=None):
        return self._matchers.new(_checked(calls_grammar(shape, answer)), [STOP])

    def allows(self, shape, text):
        grammar = self.grammar(shape)
        for token in self.tokenizer.encode_exactly(text.encode()):
            if grammar.is_complete or not next(grammar.masks([]))[token // 8] >> token % 8 & 1:
                return False
            grammar.advance(token)
        return grammar.is_satisfied

    @staticmethod
    def parse(shape, pieces, is_whole=True):
        parser, whole = ReplyParser(shape), Parsed()
        for parsed in [*map(parser.push, pieces), parser.push("", is_last=True)]:
            whole.extend(parsed)
        load = json.loads if is_whole else str
        return (
            whole.reasoning,
            whole.content,
            [Call(c.name, load(c.arguments)) for c in whole.calls],
        )


@cache
def _checked(grammar):
    return check("lark", *grammar)


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    @cache
    def make(kind, source=None, response_template=None):
        tokenizer, folder = (
            templates.tokenizer_of(kind, source),
            tmp_path_factory.mktemp("template"),
        )
        tokenizer.response_template = response_template and json.loads(response_template)
        tokenizer.save_pretrained(folder)
        return Model(folder)

    return make


@pytest.fixture(params=templates.SOURCES)
def kind(request):
    return request.param
