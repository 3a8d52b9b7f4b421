"""Things that go wrong. Each takes a running rig, does its harm, and leaves every role running again."""

import os
import random
import signal
import threading
import time
from contextlib import contextmanager
from functools import partial

from tests.support.forking import Forked
from tests.support.rig import SESSION_S, labels, narrative

# The scorer's encoder fails once whenever this file appears.
FLAKY_ENCODER = """
import pathlib
from calibrant_models.scoring.network import Network
encode = Network.encode
def flaky(self, texts):
    try:
        pathlib.Path("fail-once").unlink()
    except FileNotFoundError:
        return encode(self, texts)
    raise RuntimeError("planted")
Network.encode = flaky
"""
# `compact` takes every day for finished, and is killed before one of its steps.
COMPACTING = """
import datetime, itertools, os, signal
from calibrant_stream.sink import upkeep
from calibrant_stream.sink.stores import DiskStore, S3Store
compact, steps = upkeep.compact, itertools.count()
upkeep.compact = lambda *given, **options: compact(*given, **options, today=datetime.date.max)
def mortal(step):
    return lambda *given: os.kill(os.getpid(), signal.SIGKILL) if next(steps) == {killed_at} else step(*given)
for store, name in itertools.product((DiskStore, S3Store), ("put", "move", "delete")):
    setattr(store, name, mortal(getattr(store, name)))
"""
PRELUDES = {"scorer": FLAKY_ENCODER}


@contextmanager
def traffic(rig, reports, rate, deleted=None):
    """Reports and labels flow for as long as the block runs, and a little longer. It gives the list of those sent.

    Given the list `deleted`, it also deletes about one report in ten, of any age, and notes its id there.
    """
    done, sent = threading.Event(), []

    def send(count):
        step = reports[len(sent) : len(sent) + count]
        rig.send("narratives", map(narrative, step), flush=False)
        rig.send("labels", map(labels, step), flush=False)
        sent.extend(step)
        if deleted is not None and (id_ := random.Random(len(sent)).choice(sent)["id"]) not in deleted:
            rig.tombstones("narratives", [id_], flush=False)
            deleted.append(id_)

    def feed():
        while not done.wait(10 / rate):
            send(10)

    (thread := threading.Thread(target=feed)).start()
    try:
        rig.wait(lambda: rig.count("records"))
        yield sent
    finally:
        done.set()
        thread.join()
    assert len(sent) < len(reports), "the reports ran out before the faults did"
    send(200)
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
    with paused(sleeper):
        time.sleep(SESSION_S + 3)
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
    folder, sinks, failures = rig.config.sink.path, rig.running("sink"), rig.log().count("Not a directory")
    rig.wait(folder.exists)
    with paused(*sinks):
        aside = folder.rename(folder.with_name("aside"))
        folder.touch()
    rig.wait(lambda: rig.log().count("Not a directory") > failures)
    with paused(*sinks):
        folder.unlink()
        aside.rename(folder)


@contextmanager
def paused(*processes):
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    time.sleep(0.1)  # for each thread to stop
    try:
        yield
    finally:
        for process in processes:
            process.send_signal(signal.SIGCONT)


def fail_the_encoder(rig):
    (trigger := rig.folder / "fail-once").touch()
    rig.wait(lambda: not trigger.exists())


def swap_the_bundle(rig):
    """For the one at `rig.spare_bundle`."""
    serving, swaps = rig.config.bundle, {each: rig.log(each).count("Now serving") for each in rig.running("scorer")}
    rig.configure(bundle=str(rig.spare_bundle))
    rig.spare_bundle = serving
    rig.wait(lambda: all(rig.log(each).count("Now serving") > before for each, before in swaps.items()))


def run_compact(rig, *options, killed_at=None, prelude=""):
    """Beside whatever is running."""
    code = f"{prelude}\n{COMPACTING.format(killed_at=killed_at)}\nfrom calibrant.cli import main; main()"
    (log := rig.folder / "compact.log").write_text("")
    status = Forked(code, ["compact", str(rig.config.sink.path), *options], log, rig.folder).wait(300)
    assert status in (0, 0 if killed_at is None else -signal.SIGKILL), log.read_text()


ROLE_FAULTS = {
    **{f"kill -9 the {role}": partial(kill, role=role) for role in ("scorer", "sink", "monitor")},
    **{f"a {role} joins and one leaves": partial(join_and_leave, role=role) for role in ("scorer", "sink")},
    **{f"a {role} pauses past its session": partial(pause_past_session, role=role) for role in ("scorer", "sink")},
    "the sink cannot write": block_the_sink,
    "the encoder raises": fail_the_encoder,
    "the bundle is swapped": swap_the_bundle,
}
FAULTS = ROLE_FAULTS | {
    "the broker restarts": restart_broker,
    "kill -9 the broker": partial(restart_broker, killed=True),
}
