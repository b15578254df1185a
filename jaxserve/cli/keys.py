"""The server's keys, from flags or the environment. A key that would leave it open is refused."""

import argparse
import os

from jaxserve.errors import StartError
from jaxserve.frontend.server.options import filled_in

API_VARIABLES = ("JAXSERVE_API_KEY", "VLLM_API_KEY", "DECISION_API_KEY")
ADMIN_VARIABLES = ("JAXSERVE_ADMIN_KEY",)


def read_keys(args: argparse.Namespace) -> tuple[list[str], str | None]:
    """Return the clients' API keys, apart from those of --api-key-file, and the admin key."""
    given = (_first_given("--api-key", key, API_VARIABLES) for key in args.api_key or [None])
    api_keys = [*filter(None, given)]
    if not (args.enable_admin or args.profile_dir):
        if args.admin_key is not None:
            raise StartError("--admin-key needs --enable-admin or --profile-dir")
        return api_keys, None
    admin_key = _first_given("--admin-key", args.admin_key, ADMIN_VARIABLES)
    if (api_keys or args.api_key_file) and admin_key in (None, *api_keys):
        flag = "--enable-admin" if args.enable_admin else "--profile-dir"
        raise StartError(f"beside an API key, {flag} needs an --admin-key that differs from it")
    return api_keys, admin_key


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
