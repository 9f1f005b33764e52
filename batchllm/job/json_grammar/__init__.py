"""A JSON Schema as a grammar. The engine checks each finished answer for what that leaves out."""

import json

from llguidance import LLMatcher, grammar_from

from batchllm.job.json_grammar.closing import close_objects
from batchllm.job.json_grammar.implied_types import add_implied_types
from batchllm.job.json_grammar.loosening import loosen
from batchllm.job.json_grammar.rules import Rules
from batchllm.schemas import validator_for

_OPTIONS = {
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": True,
    "lenient": True,  # skip unknown formats, and keywords such as `not`
}


def json_grammar(source: str) -> str:
    """Raises ValueError if the source is no schema."""
    validator_for(source)
    grammar = _grammar(source, closed=True)
    # Closing can make two parts of an `allOf` contradict each other.
    failed, _ = LLMatcher.validate_grammar_with_warnings(grammar)
    return _grammar(source, closed=False) if failed else grammar


def _grammar(source: str, closed: bool) -> str:
    schema = json.loads(source)
    add_implied_types(schema)
    loosen(schema)
    if closed:
        close_objects(schema)
    # With free whitespace, few tokens are forced and a model can pad for ever.
    schema["x-guidance"] = _OPTIONS | schema.get("x-guidance", {}) | {"whitespace_flexible": False}
    rules = Rules(schema)
    if rules.are_needed:
        return grammar_from("lark", rules.lark())
    return LLMatcher.grammar_from_json_schema(json.dumps(schema))
