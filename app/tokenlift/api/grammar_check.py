"""Run as a program: reads a grammar, and prints it in llguidance's form or says what is wrong.

In a process of its own, a grammar that takes too much time or memory can be stopped.
"""

import json
import resource
import sys

from llguidance import GrammarFormat, LLMatcher, LLParserLimits, LLTokenizer, grammar_from

CPU_S, MEMORY_BYTES = 2, 1 << 30


def check(kind: GrammarFormat, text: str) -> str:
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
    # Some faults show only in use. Drafts need the rolling back.
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=limits)
    if (byte := matcher.compute_logit_bias()[:256].find(200)) >= 0:
        matcher.consume_token(byte)
        matcher.rollback(1)
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return grammar


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_S, CPU_S))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    print("started", flush=True)  # from here on, it is the grammar that can end this process
    try:
        print(json.dumps({"grammar": check(*json.load(sys.stdin))}))
    except (ValueError, RecursionError, MemoryError) as error:
        print(json.dumps({"error": str(error) or "it takes too much memory to compile"}))
