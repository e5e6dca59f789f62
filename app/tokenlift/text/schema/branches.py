"""Splits a reduced schema into branches: nodes of one type, with no reference or union on top."""

from itertools import combinations, product
from typing import Any

from tokenlift.text.schema.keywords import NOTHING, PATH, TYPES, Node, Unenforceable, reduced
from tokenlift.text.schema.merging import KEYWORDS_OF, is_of_type, merged

# Unions of unions can take time that is exponential in a schema's size. So the merges are counted.
_FREE_MERGES, _MERGES_PER_NODE = 4000, 40


class Schema:
    """Each `$ref` is `#/$defs/` and a key of `definitions`."""

    def __init__(
        self, root: Node, definitions: dict[str, Node], is_strict: bool, num_nodes: int = 0
    ) -> None:
        self.root, self.definitions, self.is_strict = root, definitions, is_strict
        self._num_merges_left = _FREE_MERGES + _MERGES_PER_NODE * num_nodes
        # Each node's branches by its id(), or None while it is being split. The node is stored
        # too, so that its id can't be reused.
        self._known: dict[int, tuple[Node, list[Node] | None]] = {}

    def types_of(self, node: Node) -> frozenset[str]:
        return frozenset(branch["type"] for branch in self.branches(node))

    def branches(self, node: Node) -> list[Node]:
        """A branch's `type` is one name, and its `allOf` holds what couldn't be merged into it.

        Raises Unenforceable.
        """
        if not node.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
            return _own_branches(node)
        if id(node) not in self._known:
            self._known[id(node)] = node, None
            try:
                self._known[id(node)] = node, _with_constants_joined(self._split(node))
            except BaseException:
                del self._known[id(node)]
                raise
        if (found := self._known[id(node)][1]) is None:
            raise Unenforceable(node[PATH], "$ref leads back to itself")
        return found

    def _split(self, node: Node) -> list[Node]:
        found = _own_branches(node)
        parts = [self.branches(part) for part in node.get("allOf", ())]
        if reference := node.get("$ref"):
            parts.append(self.branches(self.definitions[reference.removeprefix("#/$defs/")]))
        if "anyOf" in node:
            parts.append([branch for part in node["anyOf"] for branch in self.branches(part)])
        for part in parts:
            found = self._intersection(found, part, node)
        if "oneOf" not in node:
            return found
        options = [self._intersection(found, self.branches(part), node) for part in node["oneOf"]]
        if not self._discriminate(options) and self.is_strict:
            self._check_exclusive(options, node)
        return [branch for option in options for branch in option]

    def _intersection(self, these: list[Node], those: list[Node], node: Node) -> list[Node]:
        self._spend(len(these) * len(those), node)
        return [both for pair in product(these, those) if (both := merged(*pair))]

    def _spend(self, num_merges: int, node: Node) -> None:
        self._num_merges_left -= num_merges
        if self._num_merges_left < 0:
            raise Unenforceable(node[PATH], "its unions have too many combinations")

    def _discriminate(self, options: list[list[Node]]) -> bool:
        """Whether constants tell a `oneOf`'s options apart: their own, or those of one property.

        That property is then required, since an object without it might match two options.
        """
        found = [branch for option in options for branch in option]
        if _are_distinct([branch.get("enum") for branch in found]):
            return True
        for name in found[0].get("properties", ()):
            values = [self._constants(branch.get("properties", {}).get(name)) for branch in found]
            if _are_distinct(values):
                for branch in found:
                    branch["required"] = list(dict.fromkeys([*branch.get("required", ()), name]))
                return True
        return False

    def _constants(self, node: Node | None) -> list[Any] | None:
        """All the values that the node allows, if it lists them."""
        try:
            found = self.branches(node or {})
        except Unenforceable:  # it may be the union that is being split
            return None
        is_listed = all("enum" in branch for branch in found)
        return [value for branch in found for value in branch["enum"]] if is_listed else None

    def _check_exclusive(self, options: list[list[Node]], node: Node) -> None:
        for these, those in combinations(options, 2):
            self._spend(len(these) * len(those), node)
            if not all(self._are_apart(*pair) for pair in product(these, those)):
                raise Unenforceable(node[PATH], "oneOf has branches that may overlap: use anyOf")

    def _are_apart(self, one: Node, other: Node) -> bool:
        if merged(one, other) is None or _is_below(one, other) or _is_below(other, one):
            return True
        if one["type"] != "object":
            return False
        for a, b in [(one, other), (other, one)]:
            for name in a.get("required", ()) if "patternProperties" not in {**a, **b} else ():
                values = [
                    part.get("properties", {}).get(name, part.get("additionalProperties", {}))
                    for part in (a, b)
                ]
                if values[1] == NOTHING or self._differ(*values):
                    return True
        return self._discriminate([[one], [other]])

    def _differ(self, one: Node, other: Node) -> bool:
        try:
            return not self._intersection(self.branches(one), self.branches(other), {PATH: "#"})
        except Unenforceable:
            return False


def reduce_schema(given: Node, is_strict: bool) -> Schema:
    """Raises Unenforceable, but only if it is strict."""
    root, definitions, num_nodes = reduced(given, is_strict)
    return Schema(root, definitions, is_strict, num_nodes)


def _own_branches(node: Node) -> list[Node]:
    types, found = node.get("type", TYPES), []
    for name in types:
        if name == "integer" and "number" in types:
            continue
        branch = {k: v for k, v in node.items() if k == PATH or k in KEYWORDS_OF.get(name, ())}
        if "enum" in node:
            branch["enum"] = [value for value in node["enum"] if is_of_type(value, name)]
        if branch.get("enum", True):
            found.append({**branch, "type": name})
    return found


def _with_constants_joined(branches: list[Node]) -> list[Node]:
    """A union of hundreds of constants becomes one list for each type."""
    found: list[Node] = []
    lists: dict[str, Node] = {}
    for branch in branches:
        if branch.keys() - {PATH} != {"type", "enum"}:
            found.append(branch)
        elif branch["type"] in lists:
            lists[branch["type"]]["enum"] += branch["enum"]
        else:
            found.append(lists.setdefault(branch["type"], {**branch, "enum": list(branch["enum"])}))
    return found


def _are_distinct(lists: list[list[Any] | None]) -> bool:
    values = [value for one in lists for value in one or ()]
    if None in lists or any(isinstance(value, dict | list) for value in values):
        return False
    return len({(type(value) is bool, value) for value in values}) == len(values)


def _is_below(one: Node, other: Node) -> bool:
    """Whether all of one's numbers, or lengths, are less than the other's."""
    pairs = [("maximum", "minimum"), ("maxLength", "minLength"), ("maxItems", "minItems")]
    touching = [("exclusiveMaximum", "minimum"), ("maximum", "exclusiveMinimum")]
    touching.append(("exclusiveMaximum", "exclusiveMinimum"))
    return any(
        one[top] < other[bottom] or (one[top] == other[bottom] and (top, bottom) in touching)
        for top, bottom in pairs + touching
        if top in one and bottom in other
    )
