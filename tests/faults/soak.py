"""Kills the broker again and again under load, and counts what was lost: python -m tests.faults.soak"""

import argparse
import random
import sys
import tempfile
import time

from tests.support.history import History
from tests.support.served import Served


def soak(folder, kills, seed):
    chance, served = random.Random(seed), Served(folder)
    try:
        served.launch()
        time.sleep(chance.uniform(0.2, 0.5))  # even the very first start may be cut short
        history = History(served.crash_and_restart().url)
        for _ in range(kills):
            if chance.random() < 0.25:
                served.kill()
                served.launch()
                time.sleep(chance.uniform(0.1, 0.7))
                assert served.process.poll() is None, served.log
            else:
                history.wait_for_progress()
                time.sleep(chance.uniform(0, 0.4))
            served.crash_and_restart()
        return history.finish()
    finally:
        served.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200, help="not counting those during a start")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        counts = soak(folder, options.kills, options.seed)
    print(f"{options.kills} kills: " + ", ".join(f"{count:,} {name}" for name, count in counts.items()))
    sys.exit(bool(counts["lost"] or counts["invented"] or counts["stored twice"]))
