"""modelexpress serve"""

import asyncio
import logging
import signal

from modelexpress.registry.server import serving
from modelexpress.registry.store import open_store
from modelexpress.settings import Address, Settings


def run(host: str, port: int, store: str) -> None:
    settings = Settings()
    logging.basicConfig(level=settings.log_level, format="%(asctime)s %(levelname)s %(message)s")
    asyncio.run(_serve(Address(host.strip("[]"), port), store, settings))


async def _serve(address: Address, store: str, settings: Settings) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with serving(address, open_store(store), settings) as bound:
        print(f"registry listening on {bound}", flush=True)
        await stop.wait()
