"""Describe the server's routes in OpenAPI, from the schemas that check their bodies."""

import inspect
import re
from collections.abc import Iterable
from typing import Any

from aiohttp import web
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from jaxserve.config import VERSION
from jaxserve.frontend.protocols.reply import Json
from jaxserve.frontend.protocols.service import ROUTES


class _Lenient(GenerateJsonSchema):
    """Describes a field that only our own code checks as any value."""

    ignored_warning_kinds = GenerateJsonSchema.ignored_warning_kinds | {"non-serializable-default"}

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Json:
        return {}


def describe(routes: Iterable[web.AbstractRoute], root_path: str, *, needs_key: bool) -> Json:
    bodies = dict.fromkeys(route.body for route in ROUTES.values() if route.body)
    references, definitions = models_json_schema(
        [(body, "validation") for body in bodies],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Lenient,
    )
    paths: dict[str, Json] = {}
    for route in routes:
        if not route.resource or route.method == "HEAD" or not route.handler.__doc__:
            continue
        path, summary = route.resource.canonical, inspect.getdoc(route.handler) or ""
        operation: Json = {
            "summary": summary.partition("\n")[0],
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in re.findall(r"{(\w+)}", path)
            ],
            "responses": {"200": {"description": "The reply"}},
        }
        if path in ROUTES:
            body = ROUTES[path].body
            schema = references[body, "validation"] if body else {"type": "object"}
            content = {"application/json": {"schema": schema}}
            operation["requestBody"] = {"required": True, "content": content}
        paths.setdefault(path, {})[route.method.lower()] = operation
    schemes = {"key": {"type": "http", "scheme": "bearer"}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "jaxserve", "version": VERSION},
        "servers": [{"url": root_path or "/"}],
        "paths": paths,
        "components": {"schemas": definitions["$defs"], "securitySchemes": schemes},
        "security": [{"key": []}] if needs_key else [],
    }
