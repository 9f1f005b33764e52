"""An object that lists `properties` and says nothing of others gets only those.

JSON Schema would allow any other key, and a model then invents keys until `max_tokens`.
"""

from batchllm.schemas import Schema, parts_of, referred_to, walk

_ABOUT_OTHER_KEYS = ("additionalProperties", "patternProperties", "propertyNames")


def close_objects(root: Schema) -> None:
    """Changes the schema in place."""
    nodes = list(walk(root))
    # An object that is put together from parts is closed as a whole, and its parts stay open.
    wholes = {id(node) for node in nodes if _is_composite(node, root)}
    parts = {id(part) for node in nodes if id(node) in wholes for part in parts_of(node, root)[1:]}
    closed = []
    for node in nodes:
        uses_a_part = id(referred_to(node, root)) in parts
        if id(node) not in parts and (node.get("properties") or id(node) in wholes or uses_a_part):
            closed.append((node, _only_keys(parts_of(node, root))))
    for node, keys in closed:
        if keys:
            node["properties"] = {key: node.get("properties", {}).get(key, True) for key in keys}
            node["additionalProperties"] = False


def _is_composite(node: Schema, root: Schema) -> bool:
    """Whether keys come from several places that all apply."""
    places = [[referred_to(node, root)], node.get("anyOf", []), node.get("oneOf", [])]
    places += ([member] for member in node.get("allOf", []))
    with_keys = sum(
        any(_keys(part) for member in place for part in parts_of(member, root)) for place in places
    )
    return with_keys + bool(_keys(node)) > 1


def _keys(node: Schema) -> list[str]:
    dependent = (key for keys in node.get("dependentRequired", {}).values() for key in keys)
    return [*node.get("properties", {}), *node.get("required", []), *dependent]


def _only_keys(parts: list[Schema]) -> list[str]:
    """Empty if the object may have others."""
    keys = list(dict.fromkeys(key for part in parts for key in _keys(part)))
    for part in parts:
        if any(key in part for key in _ABOUT_OTHER_KEYS):
            return []
        if part.get("unevaluatedProperties", False) is not False:
            return []
        if part.get("minProperties", 0) > len(keys):
            return []
    return keys if any(part.get("properties") for part in parts) else []
