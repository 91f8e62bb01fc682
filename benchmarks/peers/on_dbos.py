"""DBOS's durable objects on SQLite, in the caller's process. A queue with a partition for each key keeps asks in turn.

Each ask is a workflow, whose record is kept. DBOS finds queued work and results by polling, so it is helped: the queue
is woken by hand around each ask, results are polled every 2 ms, and one connection spares it SQLite's busy waits.
"""

import sqlite3

import sqlalchemy
from asking import ask_all
from dbos import DBOS, DurableObject, SetEnqueueOptions
from trial import Record, Trial
from work import PRAGMAS

QUEUE = "counters"
QUEUE_POLL_SECONDS = 0.05
RESULT_POLL_SECONDS = 0.002
CONNECTIONS = 1


@DBOS.durable_object("counter")
class Counter(DurableObject):
    @DBOS.workflow()
    async def add(self, amount: int) -> int:
        count = await self.state.get_async("count", 0) + amount
        await self.state.set_async("count", count)
        return count


async def asks(trial: Trial) -> Record:
    def connect() -> sqlite3.Connection:
        db = sqlite3.connect(trial.path, timeout=30, isolation_level="IMMEDIATE", check_same_thread=False)
        db.executescript(f"{PRAGMAS} PRAGMA foreign_keys = ON;")
        return db

    async def ask(key: str) -> int:
        with SetEnqueueOptions(queue_partition_key=key):
            handle = await queue.enqueue_async(Counter.ref(key).add, 1)
        DBOS.wake_queue(QUEUE)
        count = await handle.get_result(polling_interval_sec=RESULT_POLL_SECONDS)
        DBOS.wake_queue(QUEUE)
        return count

    async def read(key: str) -> int:
        return await Counter.ref(key).state.get_async("count")

    url = f"sqlite:///{trial.path}"
    engine = sqlalchemy.create_engine(url, creator=connect, pool_size=CONNECTIONS, max_overflow=0, pool_timeout=300)
    DBOS(config={"name": "bench", "system_database_url": url, "system_database_engine": engine, "log_level": "WARNING"})
    DBOS.launch()
    try:
        queue = await DBOS.register_queue_async(QUEUE, partition_concurrency=1, polling_interval_sec=QUEUE_POLL_SECONDS)
        return await ask_all(trial, ask, read)
    finally:
        DBOS.destroy()
