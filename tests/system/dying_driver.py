"""python dying_driver.py STEP DELAY COMMAND...: the command, killed with its JVM some seconds after its STEPth
change to the output begins. With a STEP of -1 it ends well, and prints the name of each change."""

import os
import signal
import sys
import threading
from itertools import count

from sparkugc.cli import main
from sparkugc.output.storage import LocalStorage

step, delay, steps = int(sys.argv[1]), float(sys.argv[2]), count()


def die():
    os.killpg(0, signal.SIGKILL)


def counted(action):
    def act(self, *arguments, **named):
        # In one write, since several threads make changes.
        os.write(1, f"change: {' '.join(name for name in arguments if isinstance(name, str))}\n".encode())
        if next(steps) == step:
            threading.Timer(delay, die).start() if delay else die()
        return action(self, *arguments, **named)

    return act


for name in ("write", "write_table", "copy_table", "rename", "delete"):
    setattr(LocalStorage, name, counted(getattr(LocalStorage, name)))
sys.exit(main(sys.argv[3:]))
