"""Running coroutines side by side, so that none is left behind."""

import asyncio
from collections.abc import Awaitable


async def until_first(*jobs: Awaitable[None]) -> None:
    """Run the jobs until one ends, cancel the rest, and raise what that one raised."""
    await _until(asyncio.FIRST_COMPLETED, jobs)


async def until_all(*jobs: Awaitable[None]) -> None:
    """Run the jobs to their ends. If one fails, cancel the rest and raise what it raised."""
    await _until(asyncio.FIRST_EXCEPTION, jobs)


async def _until(condition: str, jobs: tuple[Awaitable[None], ...]) -> None:
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=condition)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
