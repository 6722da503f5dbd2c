"""A real Postgres and a real Redis on loopback, which ask for a password. install-servers.sh provides the programs."""

import os
import shutil
import subprocess
from contextlib import ExitStack, suppress
from glob import glob
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import psycopg
import redis
from processes import ROOT, free_port, running, wait_until

PASSWORD = "correct-horse-staple"
PROGRAMS = os.pathsep.join([str(ROOT / "build/servers/bin"), os.environ["PATH"], *glob("/usr/lib/postgresql/*/bin")])
# Postgres refuses to run as root.
UNPRIVILEGED = {"user": "nobody"} if os.getuid() == 0 else {}


class Server(ExitStack):
    def __enter__(self):
        super().__enter__()
        self.port, self.folder = free_port(), Path(self.enter_context(TemporaryDirectory()))
        if UNPRIVILEGED:
            shutil.chown(self.folder, **UNPRIVILEGED)
        self.prepare()
        self.start()
        self.callback(self.kill)
        return self

    def prepare(self):
        pass

    def start(self):
        program, *arguments = self.command()
        command = [shutil.which(program, path=PROGRAMS), *arguments]
        self.process = self.enter_context(running(command, self.folder / "log", cwd=self.folder, **UNPRIVILEGED))
        wait_until(self.answers)

    def kill(self):
        """Postgres puts each of its processes in a group of its own."""
        with suppress(psutil.NoSuchProcess):
            for process in [main := psutil.Process(self.process.pid), *main.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()

    def answers(self):
        with suppress(psycopg.OperationalError, redis.RedisError):
            return self.lists("nobody") == []


class Postgres(Server):
    name, variable, options = "postgres", "PGPASSWORD", ()

    def prepare(self):
        (self.folder / "password").write_text(PASSWORD)
        options = ["--username=feed", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--no-sync"]
        program = shutil.which("initdb", path=PROGRAMS)
        subprocess.run([program, "data", *options], cwd=self.folder, capture_output=True, check=True, **UNPRIVILEGED)

    def command(self):
        return ["postgres", "-D", "data", "-h", "127.0.0.1", "-p", self.port, "-k", "", *self.options]

    @property
    def url(self):
        return f"postgresql://feed@127.0.0.1:{self.port}/postgres"

    def connect(self):
        return psycopg.connect(self.url, password=PASSWORD, autocommit=True)

    def query(self, text, *values):
        with self.connect() as database:
            cursor = database.execute(text, values or None)
            return cursor.fetchall() if cursor.description else None

    def lists(self, user, place="sparkugc"):
        try:
            query = f"SELECT item_id::text FROM {place}.recommendations WHERE user_id = %s ORDER BY rank"
            return [item for (item,) in self.query(query, user)]
        except psycopg.errors.UndefinedTable:
            return []

    def clear(self):
        self.query("DROP SCHEMA IF EXISTS sparkugc CASCADE")


class Redis(Server):
    name, variable, options = "redis", "REDIS_PASSWORD", ("--appendonly", "yes")

    def command(self):
        return [
            "redis-server",
            "--bind",
            "127.0.0.1",
            "--port",
            self.port,
            "--requirepass",
            PASSWORD,
            "--save",
            "",
            *self.options,
        ]

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}/0"

    def connect(self):
        return redis.Redis.from_url(self.url, password=PASSWORD, decode_responses=True, retry=None)

    def lists(self, user, place="sparkugc"):
        with self.connect() as server:
            return server.lrange(f"{place}:user:{user}", 0, -1)

    def clear(self):
        self.connect().flushall()
