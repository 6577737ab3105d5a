"""Work for child processes, which must be able to import it."""

import ctypes
import os
import subprocess
import time
from pathlib import Path

from headrace_server.core.row_process import untimed


def act(item):
    match item:
        case "crash":
            ctypes.string_at(0)
        case "exit":
            raise SystemExit(3)
        case "spin":
            sum(range(10**15))  # it holds the GIL
        case "raise":
            raise KeyError("no such thing")
        case "slow":
            time.sleep(0.15)
        case "slow storage":
            with untimed():
                time.sleep(1)
        case ("program", path):
            path.write_text(str((program := subprocess.Popen(["sleep", "60"])).pid))
            program.wait()
        case Path() if not item.exists():
            item.touch()
            os.kill(os.getpid(), 9)
    return item, os.getpid()


def act_later(item):
    yield
    yield
    return act(item)
