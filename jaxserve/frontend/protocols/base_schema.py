"""What every part of a request body has in common."""

from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import pydantic

MAX_FIELDS = 256
T = TypeVar("T")
Items = Annotated[list[T], pydantic.Field(fail_fast=True)]  # a million bad items make one error


class Schema(pydantic.BaseModel):
    """A strictly typed JSON object, in which a null field counts as absent."""

    model_config = pydantic.ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > MAX_FIELDS:
            raise ValueError(f"has {len(fields):,} fields; the limit is {MAX_FIELDS}")
        return {name: _int_if_whole(value) for name, value in fields.items() if value is not None}


def _int_if_whole(value: Any) -> Any:
    """Turn a whole float into an int, since JSON does not tell 100.0 from 100."""
    return (
        int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value
    )


def at_most(limit: int, what: str) -> Any:
    """A validator that limits the length of a list or a map before any of its items is checked."""

    def check(items: Any) -> Any:
        if isinstance(items, list | dict) and len(items) > limit:
            raise ValueError(f"has {len(items):,} {what}; the limit is {limit:,}")
        return items

    return pydantic.BeforeValidator(check)


@dataclass(frozen=True)
class OrType:
    """Tells /openapi.json of another JSON type that a field's validator converts."""

    name: str

    def __get_pydantic_json_schema__(self, schema: Any, describe: Any) -> dict[str, Any]:
        return {"anyOf": [{"type": self.name}, describe(schema)]}


OR_TEXT = OrType("string")


def are_token_ids(value: Any) -> bool:
    """Whether this is a list of ints. pydantic would hold the GIL to check a list of millions."""
    return isinstance(value, list) and all(type(each) is int for each in value)
