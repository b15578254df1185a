"""What every part of a request body has in common."""

from typing import Annotated, Any, TypeVar

import pydantic

MAX_FIELDS = 256
T = TypeVar("T")
Items = Annotated[list[T], pydantic.Field(fail_fast=True)]  # a million bad items make one error


class Schema(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > MAX_FIELDS:
            raise ValueError(f"has {len(fields):,} fields; the limit is {MAX_FIELDS}")
        return {name: _whole(value) for name, value in fields.items() if value is not None}


def _whole(value: Any) -> Any:
    """JSON does not tell 100.0 from 100."""
    return (
        int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value
    )


def at_most(limit: int, what: str) -> Any:
    """For a list or a map, whose length is checked before any of its items."""

    def check(items: Any) -> Any:
        if isinstance(items, list | dict) and len(items) > limit:
            raise ValueError(f"has {len(items):,} {what}; the limit is {limit:,}")
        return items

    return pydantic.BeforeValidator(check)


def are_token_ids(value: Any) -> bool:
    """In Python, since pydantic would hold the GIL for a list of millions."""
    return isinstance(value, list) and all(type(each) is int for each in value)
