"""Random faults and compactions under steady traffic with deletes, and then a count of everything.

Usage: python -m benchmarks.chaos [--brokers 1|3] [--faults N] [--seed N]
"""

import argparse
import random
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.output import show
from calibrant.analysis.aggregation.aggregate import aggregate
from calibrant.tables.source import FileSource
from calibrant_stream.config import ROLES
from calibrant_stream.local.broker import local_broker
from tests.support import tiny
from tests.support.brokers import ThreeBrokers
from tests.support.faults import FAULTS, ROLE_FAULTS, run_compact, start, traffic
from tests.support.rig import Rig, reports

RATE, MOST_SECONDS_A_FAULT = 20, 30
ROLLING_RESTART_SHARE = 0.25  # as likely as another fault, since it takes several times as long


# A merge drops copies of rows, which could hide a sink's fault. So each file that a sink wrote is also kept aside.
KEEPING = """
import os, contextlib
from calibrant_stream.sink.stores import DiskStore
delete = DiskStore.delete
def keeping(store, name):
    if name.endswith(".parquet") and "merged" not in name:
        with contextlib.suppress(FileExistsError):
            os.link(f"parquet/{name}", f"written/all/{os.path.basename(name)}")
    delete(store, name)
DiskStore.delete = keeping
"""


class KeepingRig(Rig):
    def sink_folder(self):
        (kept := self.folder / "written" / "all").mkdir(parents=True, exist_ok=True)
        for file in self.config.sink.path.glob("*/*.parquet"):
            if "merged" not in file.name and not (kept / file.name).exists():
                (kept / file.name).hardlink_to(file)
        return kept.parent


def compactions(rng, sent, deleted):
    def compact(rig, *options, killed):
        """Afterwards `aggregate` must count each report that had reached the folder, and none deleted by then."""
        await_recovery(rig, len(before := list(sent)) + len(gone := list(deleted)))
        time.sleep(2 * rig.config.sink.roll_s)  # for the partitions that were behind the others
        run_compact(rig, *options, killed_at=rng.randrange(40) if killed else None, prelude=KEEPING)
        assert len(before) - len(deleted) <= counted(rig) <= len(sent) - len(gone)

    return {
        f"{'kill -9 ' * killed}{' '.join(['compact', *options])}": lambda rig, o=options, k=killed: compact(
            rig, *o, killed=k
        )
        for options in ([], ["--purge"])
        for killed in (False, True)
    }


def counted(rig):
    [row] = aggregate(FileSource(rig.config.sink.path), []).table[:1].to_pylist()
    return row["reports"] + row["unscored"]


def cluster_faults(cluster, rng):
    return ROLE_FAULTS | {
        "a broker restarts": lambda _: cluster.restart(rng.choice(cluster.nodes)),
        "kill -9 a broker": lambda _: cluster.restart(rng.choice(cluster.nodes), killed=True),
        "a rolling restart": lambda _: cluster.restart_in_turn(),
        "every leader changes": lambda _: cluster.change_leaders(),
        "one broker's connections are cut": lambda _: rng.choice(cluster.relays).cut(),
        "every connection is cut": lambda _: cluster.cut_connections(),
    }


def await_recovery(rig, target):
    """Until all five roles are ready, and that many records have reached Parquet's ledger and the monitor."""
    processes = [process for role in ROLES for process in rig.running(role)]
    assert len(processes) == 5, f"a role has exited\n{rig.log()[-6000:]}"
    rig.wait(lambda: rig.count("records") >= target and rig.rows() >= target)
    for process in processes:
        rig.ready(process)


def drawn(rng, names, weights, count):
    """That many faults, each with its number. A compaction that is not killed is no fault, and comes between them."""
    number = 0
    while number < count:
        [name] = rng.choices(names, weights)
        yield (number := number + (not name.startswith("compact"))), name


def main(brokers, count, seed):
    rng, recoveries, began = random.Random(seed), defaultdict(list), time.time()
    with (
        tempfile.TemporaryDirectory() as scratch,
        ThreeBrokers(Path(scratch)) if brokers == 3 else local_broker() as kafka,
    ):
        folder, faults = Path(scratch), cluster_faults(kafka, rng) if brokers == 3 else FAULTS
        encoder = tiny.write_encoder(folder / "encoder")
        first, second = (tiny.write_bundle(folder / f"bundle{n}", encoder, seed=n) for n in (1, 2))
        with KeepingRig(kafka, folder, first, sink={"roll_s": 1}) as rig:
            rig.spare_bundle = second
            for role in ("scorer", "scorer", "sink", "sink", "monitor"):
                start(rig, role)
            with traffic(rig, reports(RATE * MOST_SECONDS_A_FAULT * count, seed), RATE, deleted := []) as sent:
                faults = faults | compactions(rng, sent, deleted)
                weights = [ROLLING_RESTART_SHARE if "rolling" in name else 1 for name in faults]
                for number, name in drawn(rng, list(faults), weights, count):
                    print(f"{number}, {time.time() - began:.0f} s, {len(sent):,} sent: {name}", file=sys.stderr)
                    faults[name](rig)
                    ended = time.time()
                    await_recovery(rig, len(sent) + len(deleted))
                    recoveries[name].append(time.time() - ended)
            rig.assert_exactly_once(sent, deleted)
            standing = sorted({report["id"] for report in sent} - set(deleted))
            assert counted(rig) == len(standing)
            run_compact(rig, "--purge")
            assert sorted(pq.read_table(rig.config.sink.path)["id"].to_pylist()) == standing
    rows = [[name, len(seconds), float(np.median(seconds)), max(seconds)] for name, seconds in recoveries.items()]
    show(["fault", "times", "median seconds to recover", "longest"], sorted(rows))
    print(f"All {len(sent):,} reports and {len(deleted):,} deletions are in the topic, Parquet and the monitor, once.")
    print("After a last purge, the folder holds each report that stands once, and nothing else.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brokers", type=int, choices=(1, 3), default=3)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    main(*vars(parser.parse_args()).values())
