"""The front end of a benchmark that keeps the core in its own process, to watch its steps."""

import asyncio
import os
import sys

from jaxserve.frontend.core_process import CoreConnection
from jaxserve.frontend.server.app import Server
from jaxserve.frontend.server.options import ServerOptions
from jaxserve.link.remote import peer_connections
from jaxserve.processes import SWITCH_SECONDS


async def _main() -> None:
    """Print the URL once the core has started, and serve until the core's process has gone."""
    sys.setswitchinterval(SWITCH_SECONDS)
    core, server = CoreConnection(*peer_connections()), Server(ServerOptions())
    server.models.attach(await core.connect())
    print(await server.listen(), flush=True)
    await core.ended
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(_main())
