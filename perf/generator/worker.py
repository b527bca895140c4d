"""A load-generating process. It takes orders on the socket that is its standard input, and ends when that closes."""

import asyncio
import gc
import os
import resource
import sys
from multiprocessing.connection import Connection

import uvloop

from perf.generator.driver import Driver


async def _serve(parent: Connection) -> None:
    loop = asyncio.get_running_loop()
    endpoint, scripts = parent.recv()
    gc.freeze()  # A full collection in mid-run would show as the server's latency.
    while True:
        driver = Driver(endpoint, scripts, parent.recv())
        await driver.connect()
        parent.send(None)
        start = parent.recv()
        # The parent says nothing during a run, so a readable socket means that it has gone.
        loop.add_reader(parent.fileno(), os._exit, 1)
        records = await driver.run(start)
        loop.remove_reader(parent.fileno())
        os.set_blocking(parent.fileno(), True)  # The loop had turned that off.
        parent.send(records)


if __name__ == "__main__":
    _soft, _hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # Each request in flight has its own connection.
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(_soft, min(_hard, 10_240)), _hard))
    try:
        uvloop.run(_serve(Connection(os.dup(sys.stdin.fileno()))))
    except (EOFError, ConnectionError):
        sys.exit(0)
