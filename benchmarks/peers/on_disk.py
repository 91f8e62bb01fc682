"""The disk's own commit rate: one INSERT for each commit, with no runtime around it."""

import asyncio
import json
import sqlite3
from contextlib import closing

from trial import Record, Trial, steps_in
from work import PRAGMAS


async def sessions(trial: Trial) -> Record:
    with closing(sqlite3.connect(trial.path, isolation_level=None, check_same_thread=False)) as db:
        db.executescript(f"{PRAGMAS} CREATE TABLE events (body TEXT)")
        with trial.clock():
            step = 0
            while trial.goes_on(step):
                insert = "INSERT INTO events VALUES (?)", [json.dumps(await trial.event(0, step))]
                if trial.work.busy_seconds:
                    # On the loop's own thread it would never let the other coroutine run.
                    await asyncio.to_thread(db.execute, *insert)
                else:
                    db.execute(*insert)
                step += 1
        return steps_in(json.loads(body) for (body,) in db.execute("SELECT body FROM events ORDER BY rowid"))
