"""Tools' parameters as pydantic, Zod, OpenAPI generators and MCP servers write them."""

import datetime
import decimal
import enum
import ipaddress
import json
from typing import Annotated, Literal

import pydantic
from pydantic import Field

from tests.helpers.serving import DATA


class Level(enum.Enum):
    LOW = "low"
    HIGH = "high"


class Leaf(pydantic.BaseModel):
    weight: bool = False
    kind: Literal["leaf"] = "leaf"


class Branch(pydantic.BaseModel):
    kind: Literal["branch"] = "branch"
    child: "Annotated[Leaf | Branch, Field(discriminator='kind')] | None" = None


class One(pydantic.BaseModel):
    version: Literal[1]


class Two(pydantic.BaseModel):
    version: Literal[2] = 2


_TYPES = {
    "uuid4": pydantic.UUID4,
    "uuid1": pydantic.UUID1,
    "tagged": Annotated[Leaf | Branch, Field(discriminator="kind")],
    "numbered": Annotated[One | Two, Field(discriminator="version")],
    "decimal": decimal.Decimal,
    "enum_keys": dict[Level, bool],
    "uuid_keys": dict[pydantic.UUID4, bool],
    "short_keys": dict[Annotated[str, Field(max_length=2)], bool],
    "tuple": tuple[bool, Level],
    "secret": pydantic.SecretStr,
    "bytes": bytes,
    "address": pydantic.IPvAnyAddress,
    "ipv6": ipaddress.IPv6Address,
    "duration": datetime.timedelta,
    "int64": Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
    "models": dict[str, list[Leaf]],
}
MODELS = {
    f"pydantic/{name}": pydantic.create_model("Arguments", value=(kind, ...))
    for name, kind in _TYPES.items()
}


def taking(value, **root):
    closed = {"required": ["value"], "additionalProperties": False}
    return {"type": "object", "properties": {"value": value}, **closed, **root}


def closed(**properties):
    return taking({}) | {"properties": properties, "required": [*properties]}


FLAG = {"type": "boolean"}
NODE = {"$ref": "#/components/schemas/Node"}
_NODES = {"Node": closed(on=FLAG, next={"allOf": [NODE], "nullable": True})}
_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"  # noqa: E501
_OTHERS = {
    "zod4.1/email": taking({"type": "string", "format": "email", "pattern": _EMAIL}),
    "openapi/nullable_node": taking(NODE, components={"schemas": _NODES}),
    "openapi/extended": taking(
        {"allOf": [{"$ref": "#/definitions/A"}, {"properties": {"b": FLAG}, "required": ["b"]}]},
        definitions={"A": {"type": "object", "properties": {"a": FLAG}, "required": ["a"]}},
    ),
    "pydantic2.12/decimal": taking(
        {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}
    ),
    "openapi/float": taking(
        {"type": "number", "format": "float", "maximum": 3.4028234663852886e38}
    ),
    "schemars/uint64": taking({"type": "integer", "minimum": 0.0, "maximum": 2**64 - 1}),
    "schemars/variants": taking({"oneOf": [closed(A=FLAG), closed(B=FLAG), {"const": "C"}]}),
    "mcp/titled": taking({"oneOf": [{"const": n, "title": str(n)} for n in range(300)]}),
    "typebox/recursive": taking(
        {"$id": "T0", "type": "array", "items": {"$ref": "T0"}, "maxItems": 1}
    ),
    "draft2020/unevaluated": taking(
        {"type": "object", "unevaluatedProperties": FLAG}, **{"$schema": "urn:own"}
    ),
}
SCHEMAS = {name: model.model_json_schema() for name, model in MODELS.items()}
SCHEMAS |= json.loads((DATA / "zod_schemas.json").read_bytes()) | _OTHERS
