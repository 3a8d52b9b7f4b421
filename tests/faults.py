"""Things that go wrong. Each takes a running rig, does its harm, and leaves every role running again."""

import os
import signal
import threading
import time
from contextlib import contextmanager
from functools import partial

from tests.rig import SESSION_S, labels, narrative

# The scorer's encoder fails once whenever this file appears.
FLAKY_ENCODER = """
import pathlib
from calibrant_models.network import Network
encode = Network.encode
def flaky(self, texts):
    try:
        pathlib.Path("fail-once").unlink()
    except FileNotFoundError:
        return encode(self, texts)
    raise RuntimeError("planted")
Network.encode = flaky
"""
PRELUDES = {"scorer": FLAKY_ENCODER}


@contextmanager
def traffic(rig, reports, rate):
    """Reports and labels flow for as long as the block runs. The rest follow when it ends."""
    done = threading.Event()

    def feed():
        for start in range(0, len(reports), 10):
            rig.send("narratives", map(narrative, reports[start : start + 10]), flush=False)
            rig.send("labels", map(labels, reports[start : start + 10]), flush=False)
            done.wait(10 / rate)

    (thread := threading.Thread(target=feed)).start()
    try:
        rig.wait(lambda: rig.count("records"))
        yield
    finally:
        done.set()
        thread.join()
    rig.send("labels", [])


def start(rig, role):
    return rig.ready(rig.start(role, PRELUDES.get(role, "")))


def kill(rig, role):
    process = rig.running(role)[0]
    process.kill()
    process.wait()
    start(rig, role)


def join_and_leave(rig, role):
    old = rig.running(role)[0]
    start(rig, role)
    time.sleep(1)
    rig.stop(old)


def pause_past_session(rig, role):
    sleeper, heir = rig.running(role)[0], start(rig, role)
    time.sleep(1)
    sleeper.send_signal(signal.SIGSTOP)
    time.sleep(SESSION_S + 3)
    sleeper.send_signal(signal.SIGCONT)
    time.sleep(2)
    rig.stop(heir)


def restart_broker(rig, killed=False):
    if killed:
        os.killpg(rig.broker.process.pid, signal.SIGKILL)
    rig.broker.stop()
    rig.wait(lambda: rig.get(rig.running("scorer")[0], "/readyz")[0] == 503)
    rig.broker.start()


def block_the_sink(rig):
    """A file stands in the folder's place, which stops even root."""
    folder, sink = rig.config.sink.path, rig.running("sink")[0]
    failures = rig.log(sink).count("Not a directory")
    sink.send_signal(signal.SIGSTOP)
    aside = folder.rename(folder.with_name("aside"))
    folder.touch()
    sink.send_signal(signal.SIGCONT)
    rig.wait(lambda: rig.log(sink).count("Not a directory") > failures)
    sink.send_signal(signal.SIGSTOP)
    folder.unlink()
    aside.rename(folder)
    sink.send_signal(signal.SIGCONT)


def fail_the_encoder(rig):
    (trigger := rig.folder / "fail-once").touch()
    rig.wait(lambda: not trigger.exists())


def swap_the_bundle(rig):
    """For the one at `rig.spare_bundle`."""
    scorer, serving = rig.running("scorer")[0], rig.config.bundle
    swaps = rig.log(scorer).count("Now serving")
    rig.configure(bundle=str(rig.spare_bundle))
    rig.spare_bundle = serving
    rig.wait(lambda: rig.log(scorer).count("Now serving") > swaps)


FAULTS = {
    **{f"kill -9 the {role}": partial(kill, role=role) for role in ("scorer", "sink", "monitor")},
    **{f"a {role} joins and one leaves": partial(join_and_leave, role=role) for role in ("scorer", "sink")},
    **{f"a {role} pauses past its session": partial(pause_past_session, role=role) for role in ("scorer", "sink")},
    "the broker restarts": restart_broker,
    "kill -9 the broker": partial(restart_broker, killed=True),
    "the sink cannot write": block_the_sink,
    "the encoder raises": fail_the_encoder,
    "the bundle is swapped": swap_the_bundle,
}
