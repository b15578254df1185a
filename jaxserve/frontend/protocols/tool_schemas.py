"""The tools that a request offers, and its choice among them."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AliasChoices, Field

from jaxserve.errors import RequestError
from jaxserve.frontend.protocols.base_schema import Items, Schema, at_most
from jaxserve.text.chat.tools.call_format import Tool, ToolUse

MAX_TOOLS = 2048
_NAME = r"^[A-Za-z0-9_.:/-]{1,128}$"


class Function(Schema):
    name: Annotated[str, Field(pattern=_NAME)]
    parameters: Annotated[
        dict[str, Any], pydantic.BeforeValidator(lambda given: {} if given == [] else given)
    ] = Field({}, validation_alias=AliasChoices("parameters", "input_schema", "inputSchema"))
    strict: bool = False


class ToolSpec(Schema):
    """A function that the model may call. `tool_choice` names one in this form too."""

    type: Literal["function"] = "function"
    function: Function
    strict: bool = False
    _as_given: dict[str, Any]

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _remember(cls, fields: Any, validate: Any) -> Any:
        if isinstance(fields, dict) and "name" in fields and "function" not in fields:
            function = {name: value for name, value in fields.items() if name != "type"}
            fields = {"type": fields.get("type", "function"), "function": function}
        tool = validate(fields)
        tool._as_given = fields
        return tool

    def for_template(self) -> dict[str, Any]:
        """The tool as the client wrote it, since the template prints its keys in that order."""
        return self._as_given

    def tool(self, closes_objects: bool) -> Tool:
        function = self.function
        return Tool(
            function.name, function.parameters, function.strict or self.strict, closes_objects
        )


def function_spec(name: str, description: str, parameters: Any, is_strict: bool) -> ToolSpec:
    """Build a `ToolSpec` from the parts of another dialect's tool."""
    function = {"name": name, "description": description or None, "parameters": parameters}
    fields = {key: value for key, value in function.items() if value is not None}
    try:
        spec = ToolSpec.model_validate({"type": "function", "function": fields})
    except pydantic.ValidationError:
        raise RequestError("tools", f"the name {name[:200]!r} does not match {_NAME}") from None
    spec.strict = is_strict
    return spec


def announcement(specs: Sequence[ToolSpec]) -> str:
    """The text that tells the model of tools which join a conversation midway.

    Adding them to the prompt's list of tools would change its cached prefix.
    """
    lines = (json.dumps(spec.for_template()["function"], ensure_ascii=False) for spec in specs)
    return "\n".join(["You can now also call:", *lines])


class ToolChoice(Schema):
    """`tool_choice` in any form, read as `allowed_tools`. The prompt always lists all tools."""

    mode: Literal["none", "auto", "required"] = "auto"
    tools: Annotated[Items[ToolSpec], at_most(MAX_TOOLS, "tools")] | None = None
    is_one_call: bool = False

    @pydantic.model_validator(mode="before")
    @classmethod
    def _any_form(cls, choice: Any) -> Any:
        match choice:
            case {"type": "allowed_tools", "allowed_tools": dict(allowed)} | (
                {"type": "allowed_tools"} as allowed
            ):
                return {"mode": allowed.get("mode"), "tools": allowed.get("tools") or []}
            case {"function": dict(named)} | ({"name": _} as named):
                return {"mode": "required", "tools": [{"function": named}], "is_one_call": True}
            case str(mode) | {"type": str(mode)} if mode in ("none", "auto", "required", "any"):
                is_one = isinstance(choice, dict) and bool(choice.get("disable_parallel_tool_use"))
                return {"mode": "required" if mode == "any" else mode, "is_one_call": is_one}
            case {} if not choice:
                return choice
        raise ValueError("must be none, auto, required, a named function or allowed_tools")

    @classmethod
    def read(cls, choice: Any) -> "ToolChoice":
        try:
            return cls.model_validate(choice)
        except pydantic.ValidationError as error:
            raise RequestError("tool_choice", error.errors()[0]["msg"]) from None

    def use(
        self, specs: Sequence[ToolSpec], is_parallel: bool, closes_objects: bool
    ) -> ToolUse | None:
        """Check the choice against the tools, and return how they may be used, if there are any."""
        tools = {spec.function.name: spec.tool(closes_objects) for spec in specs}
        if len(tools) < len(specs):
            raise RequestError("tools", "two functions have the same name")
        names = [*tools] if self.tools is None else [each.function.name for each in self.tools]
        for name in (each for each in names if each not in tools):
            raise RequestError("tool_choice", f"{name} is not among the tools")
        if self.mode == "required" and not names:
            raise RequestError("tool_choice", "required needs tools")
        allowed = [tools[name] for name in dict.fromkeys(names)]
        is_parallel = is_parallel and not self.is_one_call
        return ToolUse(allowed, self.mode if allowed else "none", is_parallel) if tools else None
