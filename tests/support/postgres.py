"""A real PostgreSQL server in a temporary folder, on loopback."""

import itertools
import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

PASSWORD = "hunter2-of-the-tests"


def programs():
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    found = debian[-1] if debian else shutil.which("initdb")
    assert found, "PostgreSQL's server programs are missing; on Debian: apt-get install postgresql"
    return Path(found).resolve().parent


class Postgres:
    """`url()` names a new store each time. Without `fsync`, commits survive only the server's own crash."""

    def __init__(self, *, fsync=False, parent=None):
        self._programs = programs()
        self._folder = Path(tempfile.mkdtemp(prefix="tellask-postgres-", dir=parent))
        self._data = self._folder / "data"
        self._schemas = itertools.count()
        # PostgreSQL refuses to run as root.
        self._as = {"user": "postgres", "group": "postgres", "extra_groups": []} if os.geteuid() == 0 else {}
        if self._as:
            shutil.chown(self._folder, "postgres", "postgres")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.base = f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        secret = self._folder / "password"
        secret.write_text(PASSWORD)
        secret.chmod(0o644)
        self._run("initdb", "-U", "tester", "-A", "password", "--pwfile", secret, "-E", "UTF8", "--no-locale", "-N")
        with (self._data / "postgresql.conf").open("a") as settings:
            settings.write(f"listen_addresses = '127.0.0.1'\nport = {self.port}\nunix_socket_directories = ''\n")
            settings.write(f"fsync = {'on' if fsync else 'off'}\n")
            # Benchmarks sync. Of the tests, some count the rows read, which a vacuum would change.
            settings.write(f"autovacuum = {'on' if fsync else 'off'}\n")
        self.start()

    def url(self, **parameters):
        parameters.setdefault("schema", f"store{next(self._schemas)}")
        return f"{self.base}?{'&'.join(f'{name}={value}' for name, value in parameters.items())}"

    def connect(self):
        import psycopg

        return psycopg.connect(self.base, autocommit=True)

    def sql(self, statement, *values):
        with self.connect() as connection:
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.rownumber is not None else None

    def dump(self, url):
        """A store as plain SQL, in which its schema is named `golden`."""
        base, _, schema = url.partition("?schema=")
        command = [self._programs / "pg_dump", "--inserts", "--no-owner", "--schema", schema, base]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines(keepends=True)
        statements = [line for line in lines if line.strip() and not line.startswith(("--", "\\"))]
        return "".join(statements).replace(schema, "golden")

    def terminate(self, application="tellask %"):
        """End these connections, and give their number once they have gone."""
        ended = "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE application_name LIKE %s"
        return len(self.sql(ended, application))

    def start(self):
        self._run("pg_ctl", "start", "--wait", "--log", self._folder / "log")

    def stop(self, mode="immediate"):
        """`immediate` is a crash, with recovery at the next start, and `fast` an orderly end."""
        self._run("pg_ctl", "stop", "--wait", "--mode", mode)

    def restart(self, mode="immediate"):
        self.stop(mode)
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        try:
            if (self._data / "postmaster.pid").exists():
                self.stop()
        finally:
            shutil.rmtree(self._folder)

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", self._data, *arguments]
        done = subprocess.run(command, cwd=self._folder, capture_output=True, text=True, **self._as)
        log = self._folder / "log"
        assert not done.returncode, done.stdout + done.stderr + (log.read_text()[-2000:] if log.exists() else "")


_FORMAT_1 = """
    CREATE TABLE sessions (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, name bytea NOT NULL UNIQUE,
        epoch bigint GENERATED ALWAYS AS IDENTITY, owner bigint, last_seq bigint NOT NULL DEFAULT 0,
        status text NOT NULL DEFAULT 'idle', topology bytea, created float8, updated float8
    ) WITH (fillfactor = 70);
    CREATE INDEX unsettled ON sessions (name) WHERE status IN ('running', 'interrupted');
    CREATE TABLE events (
        session bigint NOT NULL, first_seq bigint NOT NULL, last_seq bigint NOT NULL, lines bytea NOT NULL,
        PRIMARY KEY (session, last_seq)
    );
    CREATE TABLE marks (session bigint NOT NULL, key bytea NOT NULL, value bytea NOT NULL, PRIMARY KEY (session, key));
    CREATE UNLOGGED TABLE mail (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, address bytea NOT NULL, epoch bigint,
        posted timestamptz NOT NULL DEFAULT now(), data bytea NOT NULL
    );
    CREATE TABLE tellask_format (version integer NOT NULL);
    INSERT INTO tellask_format VALUES (1);
"""


def copy_format_1(source, where):
    """Copy a SQLite store of format 1 to a path, or into a new schema that has the first release's tables."""
    if not where.startswith("postgresql://"):
        return shutil.copyfile(source, where)
    import psycopg

    base, _, schema = where.partition("?schema=")
    with psycopg.connect(base) as new, closing(sqlite3.connect(f"{source.as_uri()}?immutable=1", uri=True)) as old:
        new.execute(f"CREATE SCHEMA {schema}; SET search_path = {schema}; {_FORMAT_1}")
        sessions = "SELECT id, CAST(name AS BLOB), last_seq, status, CAST(topology AS BLOB), created, updated"
        for id, *columns in old.execute(f"{sessions} FROM sessions"):
            insert = "INSERT INTO sessions VALUES (DEFAULT, %s, DEFAULT, NULL, %s, %s, %s, %s, %s) RETURNING id"
            (new_id,) = new.execute(insert, columns).fetchone()
            for chunk in old.execute("SELECT first_seq, last_seq, lines FROM events WHERE session = ?", (id,)):
                new.execute("INSERT INTO events VALUES (%s, %s, %s, %s)", (new_id, *chunk))
            for mark in old.execute("SELECT CAST(key AS BLOB), value FROM marks WHERE session = ?", (id,)):
                new.execute("INSERT INTO marks VALUES (%s, %s, %s)", (new_id, *mark))
    return where


def copy_format_2(source, where):
    """Copy the golden store of this name: its SQLite file to a path, or its dump into a new schema."""
    if not where.startswith("postgresql://"):
        return shutil.copyfile(source.with_suffix(".db"), where)
    import psycopg

    base, _, schema = where.partition("?schema=")
    with psycopg.connect(base) as new:
        new.execute(source.with_suffix(".sql").read_text().replace("golden", schema))
    return where
