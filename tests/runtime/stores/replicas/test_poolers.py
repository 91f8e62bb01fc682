"""A real PgBouncer in front of the server."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest
from support import completed, finish, topology
from support.postgres import PASSWORD

import tellask

pytestmark = pytest.mark.postgres


@contextmanager
def pgbouncer(postgres, folder, settings):
    """Gives the URL of the server, through the pooler."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "PgBouncer is missing; on Debian: apt-get install pgbouncer"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "pgbouncer.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=tester password={PASSWORD}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
        f"log_connections = 0\nlog_disconnections = 0\n{settings}\n"
    )
    not_as_root = ["--user", "postgres"] if os.geteuid() == 0 else []
    with subprocess.Popen([program, *not_as_root, folder / "pgbouncer.ini"], stderr=subprocess.PIPE, text=True) as pool:
        try:
            assert any("process up" in line for line in pool.stderr)
            yield postgres.base.replace(f":{postgres.port}/", f":{port}/")
        finally:
            pool.terminate()


@pytest.mark.parametrize("settings", ["transaction", "statement", "transaction\nserver_round_robin = 1"])
def test_a_pooler_that_shares_connections_is_refused_before_any_setting_can_leak(postgres, tmp_path, settings):
    import psycopg

    with pgbouncer(postgres, tmp_path, f"pool_mode = {settings}") as url:
        if "round_robin" in settings:
            with psycopg.connect(url) as first, psycopg.connect(url) as second:  # These fill the pool.
                assert first.execute("SELECT 1").fetchone() == second.execute("SELECT 1").fetchone()
        with pytest.raises(tellask.StoreError, match="PgBouncer with pool_mode = transaction"):
            tellask.System(f"{url}?schema=pooled")
        with psycopg.connect(url, autocommit=True, prepare_threshold=None) as other:
            assert {other.execute("SHOW enable_seqscan").fetchone() for _ in range(4)} == {("on",)}


def test_a_pooler_in_session_mode_works(postgres, tmp_path):
    with pgbouncer(postgres, tmp_path, "pool_mode = session") as url, tellask.System(f"{url}?schema=pooled") as system:
        assert completed(finish(system, topology(echo=lambda ctx, text: text), "hello")) == "hello"
