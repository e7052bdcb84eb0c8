"""The worker's process, which `onecard serve` starts."""

import argparse
import logging
import signal
import sys
from pathlib import Path

from filelock import FileLock

from onecard.pipeline.errors import JobError
from onecard.store.card import Limits
from onecard.store.home import Home
from onecard.store.store import Store
from onecard.worker.local import LocalLauncher
from onecard.worker.worker import Worker


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("home", type=Path)
    parser.add_argument("--memory", type=int)
    parser.add_argument("--headroom", type=int)
    arguments = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s", level=logging.INFO)

    home = Home(arguments.home)
    # The worker of a `serve` that was killed may still be waiting for its stage's checkpoint.
    with FileLock(home.lock("worker")):
        worker = Worker(Store(home), LocalLauncher(Limits(memory=arguments.memory, headroom=arguments.headroom)))
        signal.signal(signal.SIGTERM, lambda *_: worker.stop())
        worker.run()


if __name__ == "__main__":
    try:
        main()
    except JobError as error:
        sys.exit(str(error))
