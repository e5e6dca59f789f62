"""Builds a grammar in llguidance's Lark, rule by rule.

llguidance's lexer takes the longest terminal and looks one byte ahead. So where two terminals may
come next, neither may be a much shorter prefix of the other: the shorter could never be chosen.
"""

import json
from collections.abc import Iterable
from typing import NamedTuple

ANY = "/(?s:.*)/"


class Constraint(NamedTuple):
    """A rule made from a client's keywords, which llguidance may turn out not to support."""

    name: str
    origin: str  # where in the request it came from, for an error message
    bodies: tuple[str, ...]  # the first that compiles is used; each stands by itself


class Grammar(NamedTuple):
    text: str
    constraints: tuple[Constraint, ...] = ()  # rules that `text` uses and doesn't define


class Rules:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[object, str] = {}
        self._constraints: list[Constraint] = []
        self._num_names = 0

    def new_name(self, is_terminal: bool = False) -> str:
        self._num_names += 1
        return f"{'T' if is_terminal else 'r'}{self._num_names}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str, is_terminal: bool = False) -> str:
        if (body, is_terminal) not in self._names:
            name = self._names[body, is_terminal] = self.new_name(is_terminal)
            self.define(name, body)
        return self._names[body, is_terminal]

    def terminal(self, body: str) -> str:
        return self.rule(body, is_terminal=True)

    def lazy(self, terminal: str) -> str:
        """A rule that ends at the terminal's first match, and wins over other terminals there."""
        if (terminal, "lazy") not in self._names:
            name = self._names[terminal, "lazy"] = self.new_name()
            self.define(f"{name}[lazy]", terminal)
        return self._names[terminal, "lazy"]

    def constraint(self, origin: str, bodies: Iterable[str], is_terminal: bool = False) -> str:
        if (bodies := tuple(dict.fromkeys(bodies))) not in self._names:
            name = self._names[bodies] = self.new_name(is_terminal)
            self._constraints.append(Constraint(name, origin, bodies))
        return self._names[bodies]

    def checkpoint(self) -> tuple[int, int, int]:
        return len(self._lines), len(self._names), len(self._constraints)

    def go_back(self, checkpoint: tuple[int, int, int]) -> None:
        """Drops the rules added since the checkpoint, which may refer to undefined ones."""
        num_lines, num_names, num_constraints = checkpoint
        del self._lines[num_lines:], self._constraints[num_constraints:]
        self._names = dict(list(self._names.items())[:num_names])

    def grammar(self, start: str) -> Grammar:
        return Grammar("\n".join([f"start: {start}", *self._lines]), tuple(self._constraints))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def any_of(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(one.strip() or chr(34) * 2 for one in dict.fromkeys(alternatives))})"


def without(*markers: str) -> str:
    """Any text that holds none of the markers."""
    return f"({ANY} & ~({ANY} {any_of(map(literal, markers))} {ANY}))" if markers else ANY
