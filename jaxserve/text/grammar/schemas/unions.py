"""`oneOf` means exactly one. It is enforced as `anyOf`, where no value can fit two options."""

import itertools
import json
from collections.abc import Collection, Sequence

from jaxserve.text.grammar.schemas.alternatives import (
    Schema,
    alternatives,
    listed,
    may_share_type,
    member,
)

MAX_COMPARED = 200  # options that are compared in pairs
MAX_DEPTH = 3  # of properties that tell objects apart


def tags_of(options: Sequence[list[Schema]], root: Schema) -> list[str]:
    """The properties in which every object among the options has listed values of its own."""
    objects = [[each for each in option if "properties" in each] for option in options]
    names = next((option[0]["properties"] for option in objects if option), ())

    def values(option: list[Schema], name: str) -> list[Schema]:
        return [own for each in option for own in alternatives(member(each, name), root)]

    return [name for name in names if _differ([values(option, name) for option in objects])]


def are_exclusive(
    options: Sequence[list[Schema]], root: Schema, tags: Collection[str], depth: int = 0
) -> bool:
    """Each option is its alternatives. `tags` are among those of `tags_of`."""
    every = [each for option in options for each in option]
    is_tagged = any(all(_requires(each, tag) for each in every) for tag in tags)
    return (
        is_tagged
        or _differ(options)
        or (
            len(options) <= MAX_COMPARED
            and all(
                _exclude(one, other, root, depth)
                for pair in itertools.combinations(options, 2)
                for one, other in itertools.product(*pair)
            )
        )
    )


def width(union: Schema, root: Schema) -> int:
    """How many optional properties may come first. The parser holds them all at once."""
    count = 0
    for each in alternatives(union, root):
        required = set(each.get("required", ()))
        names = [*each.get("properties", ())]
        count += next((at for at, name in enumerate(names) if name in required), len(names))
    return count


def _requires(schema: Schema, name: str) -> bool:
    return schema.get("type") == "object" and name in schema.get("required", ())


def _differ(options: Sequence[list[Schema]]) -> bool:
    """Whether all list their values, and no two options share one."""
    if any(listed(each) is None for option in options for each in option):
        return False
    values = [{_key(v) for each in option for v in listed(each) or ()} for option in options]
    return sum(map(len, values)) == len(set().union(*values))


def _key(value: object) -> object:
    return value if type(value) in (int, float) else json.dumps(value, sort_keys=True)


def _exclude(one: Schema, other: Schema, root: Schema, depth: int) -> bool:
    if not may_share_type(one, other) or _differ([[one], [other]]):
        return True
    if "object" not in (one.get("type"), other.get("type")) or depth == MAX_DEPTH:
        return False
    names = dict.fromkeys([*one.get("required", ()), *other.get("required", ())])
    pairs = ([alternatives(member(each, name), root) for each in (one, other)] for name in names)
    return any(are_exclusive(pair, root, (), depth + 1) for pair in pairs)
