"""A schema with `properties` and no `type` means an object, though JSON Schema allows `false`."""

from batchllm.schemas import Schema, parts_of, walk

_IMPLIED = {
    **dict.fromkeys(("properties", "patternProperties", "additionalProperties"), "object"),
    **dict.fromkeys(("items", "prefixItems"), "array"),
    "pattern": "string",
}


def add_implied_types(root: Schema) -> None:
    """Changes the schema in place."""
    nodes = list(walk(root))
    # Where a whole or one of its parts says what the value is, that holds: it may allow null.
    settled = {id(part) for node in nodes if "type" in node for part in parts_of(node, root)}
    implied = []
    for node in nodes:
        kinds = list(dict.fromkeys(kind for key, kind in _IMPLIED.items() if key in node))
        says_so = any(part.keys() & {"type", "enum", "const"} for part in parts_of(node, root))
        if kinds and id(node) not in settled and not says_so:
            implied.append((node, kinds[0] if len(kinds) == 1 else kinds))
    for node, kind in implied:
        node["type"] = kind
