"""Run as a program: reads a grammar, and prints it in llguidance's form or says what is wrong.

In a process of its own, a grammar that takes too much time or memory can be stopped.
"""

import json
import resource
import sys
from collections.abc import Sequence

from llguidance import GrammarFormat, LLMatcher, LLParserLimits, LLTokenizer, grammar_from

CPU_S, MEMORY_BYTES = 2, 1 << 30
_BYTES = LLTokenizer("byte")


# A name, an origin and bodies. This copies `tokenlift.text.lark`, which would be slow to import.
Constraint = tuple[str, str, Sequence[str]]


class ConstraintError(ValueError):
    """Its arguments are the reason and the constraint's origin."""


def check(kind: GrammarFormat, text: str, constraints: Sequence[Constraint] = ()) -> str:
    """Gives each of the grammar's constraints the first of its bodies that compiles."""
    # llguidance notices a terminal that matches nothing only once a reply reaches it, so each
    # terminal is tried by itself first.
    terminals = [_first_rule(*one) for one in constraints if one[0].isupper()]
    rules = [one for one in constraints if not one[0].isupper()]
    try:
        strictest = (f"{name}: {bodies[0]}" for name, _, bodies in rules)
        return _compiled(kind, "\n".join([text, *terminals, *strictest]))
    except ValueError:
        if not rules:
            raise
    return _compiled(kind, "\n".join([text, *terminals, *(_first_rule(*one) for one in rules)]))


def _first_rule(name: str, origin: str, bodies: Sequence[str]) -> str:
    reason = ""
    for body in bodies:
        try:
            _compiled("lark", f"start: {name}\n{name}: {body}")
        except ValueError as error:
            reason = str(error)
        else:
            return f"{name}: {body}"
    raise ConstraintError(reason, origin)


def _compiled(kind: GrammarFormat, text: str) -> str:
    grammar = grammar_from(kind, text)
    limits = LLParserLimits(verbose_errors=False)
    is_error, complaints = LLMatcher.validate_grammar_with_warnings(grammar, limits=limits)
    if is_error:
        raise ValueError(complaints[0])
    if complaints:
        is_of_tokens = "no tokenizer" in complaints[0]
        raise ValueError(
            "a grammar is of text, and can't name tokens" if is_of_tokens else complaints[0]
        )
    # Some faults show only in use, so take one step. Roll it back too, as a rejected draft does.
    matcher = LLMatcher(_BYTES, grammar, log_level=0, limits=limits)
    if (byte := matcher.compute_logit_bias()[:256].find(200)) >= 0:
        matcher.consume_token(byte)
        matcher.rollback(1)
    elif not (matcher.is_error() or matcher.is_accepting()):
        raise ValueError("no text follows it")
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return grammar


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_S, CPU_S))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    print("started", flush=True)  # if the process dies after this, the grammar is at fault
    try:
        print(json.dumps({"grammar": check(*json.load(sys.stdin))}))
    except ConstraintError as error:
        print(json.dumps(dict(zip(["error", "origin"], error.args, strict=True))))
    except (ValueError, RecursionError, MemoryError) as error:
        print(json.dumps({"error": str(error) or "it takes too much memory to compile"}))
