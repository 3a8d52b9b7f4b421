"""Tying a process's life to its parent's. The parent holds the child's stdin, which closes however it dies.

Run as a module, this ties any command: `python -m calibrant_stream.runtime.tether java …`.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

STOP_WITHIN_S = 40


def start_tethered(command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
    """In a process group of its own, so that Ctrl-C reaches only the parent, which stops its children in order."""
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **options)


def stop_tethered(process: "subprocess.Popen[bytes]", within_s: float = STOP_WITHIN_S) -> int:
    if process.stdin:
        process.stdin.close()
    try:
        return process.wait(within_s)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return process.wait()


def when_released(action: Callable[[], object]) -> None:
    def wait() -> None:
        while os.read(0, 1024):
            pass
        action()

    threading.Thread(target=wait, name="tether", daemon=True).start()


if __name__ == "__main__":
    child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    when_released(child.terminate)
    sys.exit(child.wait())
