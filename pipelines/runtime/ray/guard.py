"""A script that ends a private Ray when the driver that started it is killed outright.

The kernel then ends Ray's main processes, but its agents would stay for a minute and a busy worker until it is done.
It imports nothing of rollmill, to stay small.
"""

import contextlib
import os
import sys
import time

import psutil

_SECONDS_BETWEEN_LOOKS = 0.5


def main(driver_id: int) -> None:
    driver, born = psutil.Process(driver_id), psutil.Process().create_time()
    known: set[psutil.Process] = set()
    raylets: list[psutil.Process] = []
    while os.getppid() == driver_id:
        with contextlib.suppress(psutil.Error):
            raylets = raylets or [p for p in driver.children() if p.name() == "raylet" and p.create_time() >= born]
            known = {process for process in known if process.is_running()}
            known.update(*(raylet.children(recursive=True) for raylet in raylets))
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    for process in known:
        with contextlib.suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    main(int(sys.argv[1]))
