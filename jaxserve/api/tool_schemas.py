"""The tools that a request offers, and its choice among them."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AliasChoices, Field

from jaxserve.api.base_schema import Items, Schema, at_most
from jaxserve.errors import RequestError
from jaxserve.text.tools.call_format import Tool, ToolUse

MAX_TOOLS = 2048


class Function(Schema):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
    parameters: Annotated[
        dict[str, Any], pydantic.BeforeValidator(lambda given: {} if given == [] else given)
    ] = Field({}, validation_alias=AliasChoices("parameters", "input_schema", "inputSchema"))
    strict: bool = False


class ToolSpec(Schema):
    """Also the form in which `tool_choice` names a function."""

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
        """With its keys in the client's order, since the template prints them."""
        return self._as_given

    def tool(self, closes_objects: bool) -> Tool:
        function = self.function
        return Tool(
            function.name, function.parameters, function.strict or self.strict, closes_objects
        )


class ToolChoice(Schema):
    """Every form is read as that of `allowed_tools`. The prompt lists all tools in any case."""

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

    def use(
        self, specs: Sequence[ToolSpec], is_parallel: bool, closes_objects: bool
    ) -> ToolUse | None:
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
