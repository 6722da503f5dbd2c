"""Servers and jobs as processes of their own, on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
# A session in the tests' own process leaves variables that would make a child take it for its own.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("PYSPARK", "SPARK"))} | {
    "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
    "SPARK_LOCAL_IP": "127.0.0.1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
SPARK_4_1, JAVA_FOR_4_1 = ROOT / "build/spark-4.1/bin", ROOT / "build/java-for-4.1"
# Each is given out once, and lies below those that the system lends to clients before a server can bind them.
PORTS = iter(range(20_000 + os.getpid() % 100 * 100, 32_000))
# Tiny inputs never repay the optimising compiler.
QUICK_JVM = "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=400m"


def free_port():
    for port in PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(arguments, log, **options):
    """The process and all that it starts end with the block."""
    with log.open("w") as file:
        process = subprocess.Popen(
            list(map(str, arguments)),
            stdout=file,
            stderr=file,
            start_new_session=True,
            **{"env": ENVIRONMENT} | options,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def finish(arguments, log, **options):
    """Run to a good end, and give what was printed."""
    with running(arguments, log, **options) as process:
        assert process.wait() == 0, log.read_text()[-4000:]
    return log.read_text()
