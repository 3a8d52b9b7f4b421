"""Random faults under steady traffic, with two scorers and two sinks, and then a count of everything.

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

from benchmarks.output import show
from calibrant_stream.config import ROLES
from calibrant_stream.local.broker import local_broker
from tests.support import tiny
from tests.support.brokers import ThreeBrokers
from tests.support.faults import FAULTS, ROLE_FAULTS, start, traffic
from tests.support.rig import Rig, reports

RATE, MOST_SECONDS_A_FAULT = 20, 30
ROLLING_RESTART_SHARE = 0.25  # as likely as another fault, since it takes several times as long


def cluster_faults(cluster, rng):
    return ROLE_FAULTS | {
        "a broker restarts": lambda _: cluster.restart(rng.choice(cluster.nodes)),
        "kill -9 a broker": lambda _: cluster.restart(rng.choice(cluster.nodes), killed=True),
        "a rolling restart": lambda _: cluster.restart_in_turn(),
        "every leader changes": lambda _: cluster.change_leaders(),
        "one broker's connections are cut": lambda _: rng.choice(cluster.relays).cut(),
        "every connection is cut": lambda _: cluster.cut_connections(),
    }


def await_recovery(rig, sent):
    """Until all five roles are ready, and everything sent so far has reached Parquet's ledger and the monitor."""
    target, processes = len(sent), [process for role in ROLES for process in rig.running(role)]
    assert len(processes) == 5, f"a role has exited\n{rig.log()[-6000:]}"
    rig.wait(lambda: rig.count("records") >= target and rig.rows() >= target)
    for process in processes:
        rig.ready(process)


def main(brokers, count, seed):
    rng, recoveries, began = random.Random(seed), defaultdict(list), time.time()
    with (
        tempfile.TemporaryDirectory() as scratch,
        ThreeBrokers(Path(scratch)) if brokers == 3 else local_broker() as kafka,
    ):
        folder, faults = Path(scratch), cluster_faults(kafka, rng) if brokers == 3 else FAULTS
        encoder = tiny.write_encoder(folder / "encoder")
        first, second = (tiny.write_bundle(folder / f"bundle{n}", encoder, seed=n) for n in (1, 2))
        weights = [ROLLING_RESTART_SHARE if "rolling" in name else 1 for name in faults]
        with Rig(kafka, folder, first, sink={"roll_s": 1}) as rig:
            rig.spare_bundle = second
            for role in ("scorer", "scorer", "sink", "sink", "monitor"):
                start(rig, role)
            with traffic(rig, reports(RATE * MOST_SECONDS_A_FAULT * count, seed), RATE) as sent:
                for number, name in enumerate(rng.choices(list(faults), weights, k=count), 1):
                    print(f"{number}, {time.time() - began:.0f} s, {len(sent):,} sent: {name}", file=sys.stderr)
                    faults[name](rig)
                    ended = time.time()
                    await_recovery(rig, sent)
                    recoveries[name].append(time.time() - ended)
            rig.assert_exactly_once(sent)
    rows = [[name, len(seconds), float(np.median(seconds)), max(seconds)] for name, seconds in recoveries.items()]
    show(["fault", "times", "median seconds to recover", "longest"], sorted(rows))
    print(f"All {len(sent):,} records are in the topic, Parquet and the monitor's counts, exactly once.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brokers", type=int, choices=(1, 3), default=3)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    main(*vars(parser.parse_args()).values())
