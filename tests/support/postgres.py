"""A real PostgreSQL server in a temporary folder, on loopback."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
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
