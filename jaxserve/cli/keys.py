"""The server's keys, from flags or the environment. A key that would leave it open is refused."""

import argparse
import os
import re

from jaxserve.errors import StartError

API_VARIABLES = ("JAXSERVE_API_KEY", "VLLM_API_KEY", "DECISION_API_KEY")
ADMIN_VARIABLES = ("JAXSERVE_ADMIN_KEY",)
# As shells, Windows, Kubernetes, Helm and CI systems write a variable.
_UNEXPANDED = re.compile(r"\$[A-Za-z_]\w*|%\w+%|.*(\$\{.*\}|\$\(.*\)|\{\{.*\}\}).*", re.DOTALL)


def read_keys(args: argparse.Namespace) -> tuple[str | None, str | None]:
    """Return the clients' API key and the admin key."""
    api_key = _first_given("--api-key", args.api_key, API_VARIABLES)
    if not (args.enable_admin or args.profile_dir):
        if args.admin_key is not None:
            raise StartError("--admin-key needs --enable-admin or --profile-dir")
        return api_key, None
    admin_key = _first_given("--admin-key", args.admin_key, ADMIN_VARIABLES)
    if api_key and admin_key in (None, api_key):
        flag = "--enable-admin" if args.enable_admin else "--profile-dir"
        raise StartError(f"beside an API key, {flag} needs an --admin-key that differs from it")
    return api_key, admin_key


def filled_in(name: str, value: str) -> str:
    """Strip a value, and refuse it without showing it if it is blank or an unexpanded variable."""
    if not (value := value.strip()):
        raise StartError(f"{name} is given but empty; give it a value, or leave it out")
    if _UNEXPANDED.fullmatch(value):
        raise StartError(f"{name} holds a variable that nothing has expanded; give its value")
    return value


def _first_given(flag: str, value: str | None, variables: tuple[str, ...]) -> str | None:
    """The flag's value, or else that of the first variable which is set and not blank."""
    if value is not None:
        return filled_in(flag, value)
    set_variables = [name for name in variables if name in os.environ]
    name = next(
        (name for name in set_variables if os.environ[name].strip()),
        set_variables and set_variables[0],
    )
    return filled_in(name, os.environ[name]) if isinstance(name, str) else None
