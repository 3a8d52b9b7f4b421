"""Starting a role in a moment, by forking a process that has already imported its libraries."""

import multiprocessing
import os
import signal
import subprocess
import sys

CONTEXT = multiprocessing.get_context("forkserver")
ROLE_MODULES = ("scorer.role", "sink.role", "monitor.role")
CONTEXT.set_forkserver_preload(
    [
        *(f"calibrant_stream.{name}" for name in ROLE_MODULES),
        *(
            "calibrant.cli",
            "calibrant.service",
            "calibrant.reports.pages",
            "calibrant_models.encoders.runtimes.openvino_backend",
        ),
    ]
)


class Forked:
    """As much of subprocess.Popen as the rig uses."""

    stdin = None

    def __init__(self, code, arguments, log, folder):
        self._process = CONTEXT.Process(target=_run, args=(code, arguments, log, folder, dict(os.environ)))
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("a role", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run(code, arguments, log, folder, environment):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(multiprocessing.parent_process().sentinel, 0)  # it closes with the parent, as a tether does
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    sys.argv = ["calibrant", *arguments]
    exec(code, {"__name__": "__main__"})
