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
        return {name: value for name, value in fields.items() if value is not None}
