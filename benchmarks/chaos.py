"""Fifty random faults under steady traffic, then a count of everything. Usage: python -m benchmarks.chaos [SEED]"""

import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.output import show
from calibrant_stream.local.broker import local_broker
from tests import tiny
from tests.faults import FAULTS, PRELUDES, traffic
from tests.rig import Rig, reports

FAULT_COUNT, RECORDS, RATE = 50, 40_000, 60


def main(seed):
    faults, sent, began = random.Random(seed).choices(list(FAULTS), k=FAULT_COUNT), reports(RECORDS, seed), time.time()
    with tempfile.TemporaryDirectory() as scratch, local_broker() as broker:
        folder = Path(scratch)
        encoder = tiny.write_encoder(folder / "encoder")
        first, second = (tiny.write_bundle(folder / f"bundle{n}", encoder, seed=n) for n in (1, 2))
        with Rig(broker, folder, first) as rig:
            rig.spare_bundle = second
            rig.start_all(**PRELUDES)
            with traffic(rig, sent, RATE):
                for fault in faults:
                    print(f"{time.time() - began:4.0f} s, {rig.count('records'):,} records: {fault}", file=sys.stderr)
                    FAULTS[fault](rig)
            rig.assert_exactly_once(sent)
    show(["fault", "times"], Counter(faults).most_common())
    print(f"All {RECORDS:,} records are in the topic, Parquet and the monitor's counts, exactly once.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 0)
