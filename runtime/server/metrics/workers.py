"""Lets each of several workers behind one port answer a scrape for all of them.

Each gives its figures on a Unix socket in a private folder. They are labelled by worker and not summed, since a sum
would fall when a worker is replaced, which Prometheus takes for a reset of the whole.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ....actors.services.metrics.figures import Figures
from ....actors.services.metrics.meter import WAIT_SECONDS
from ....topology.errors import TellaskError
from ..service import Service


@asynccontextmanager
async def sharing_metrics(service: Service, folder: Path) -> AsyncIterator[None]:
    async def give(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(TellaskError, OSError):
            writer.write(msgspec.json.encode(await service.figures()))
            await writer.drain()

    with closing(await asyncio.start_unix_server(give, folder / str(os.getpid()))):
        service.figures_of_workers = partial(_of_all, folder)
        yield


async def _of_all(folder: Path) -> Figures:
    answers = await asyncio.gather(*map(_of_worker, folder.iterdir()))
    return tuple(sample for figures in answers for sample in figures)


async def _of_worker(path: Path) -> Figures:
    """One that has ended, drains or hangs has no series."""
    with suppress(OSError, msgspec.DecodeError):
        async with asyncio.timeout(2 * WAIT_SECONDS):
            reader, writer = await asyncio.open_unix_connection(path)
            with closing(writer):
                figures = msgspec.json.decode(await reader.read(), type=Figures)
        return tuple(replace(sample, labels=(*sample.labels, path.name)) for sample in figures)
    return ()
