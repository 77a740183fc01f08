"""Running a command on a cluster while its processes and its store fail.

A fault of a process strikes while a worker is uploading a shard, and the proxy holds that upload until it has.
"""

import contextlib
import json
import queue
import signal
import subprocess
import sys
import threading
import time
from collections import Counter

import psutil

from support import cli
from support.cluster import family, is_working, kill

STORE_FAULTS = ("503", "reset", "cut", "lose")
_BRIEF_SECONDS, _LONG_SECONDS = 3, 60  # Of a partition. Ray gives a node up only in a long one.
# The command line, with less patience for a straggler or a dead head, so that a quick run does not sit those out.
# A signal tells it when the head is about to go: until then, one that is only slow must not end the job.
_IMPATIENT = """
import signal
from rollmill.cli import main
from rollmill.pipelines.runtime.ray import room
from rollmill.pipelines.runtime.scheduling import schedule
schedule.LEAST_STRAGGLER_SECONDS = 5
signal.signal(signal.SIGUSR1, lambda *_: setattr(room, "HEAD_PATIENCE_SECONDS", 5))
main()
"""


class Chaos:
    def __init__(self, cluster, proxy, random, store_fault_rate, impatient=False):
        self.cluster, self.proxy, self.random = cluster, proxy, random
        self._store_fault_rate = store_fault_rate
        self.fired = Counter()
        self._is_impatient = impatient
        self._uploads = queue.Queue()
        self._lock = threading.Lock()
        self._paused = None
        self._is_armed = False
        self._partitions = []
        self.stderr = ""  # Of the drivers that ended by themselves.

    def run(self, arguments, faults):
        """Run the command to its end, starting it again whenever a fault was meant to end it."""
        self._command = [*arguments, "--json"]
        self._start()
        self.proxy.fault = self._on_request
        try:
            for fault in faults:
                self._strike(fault)
            out, err = self._driver.communicate()
            self.stderr += err
            assert self._driver.returncode == 0, out + err
        finally:
            self.proxy.fault = lambda request: None
            kill(family(self._driver.pid) if self._driver.poll() is None else [])
            self._resume()
            self._outlast_partitions()
        return json.loads(out)

    def _start(self):
        self._leftovers = list(filter(is_working, self.cluster.processes()))  # Of earlier drivers. Ray ends them soon.
        program = [sys.executable, "-c", _IMPATIENT] if self._is_impatient else cli.COMMAND
        command = [*program, *map(str, self._command), "--address", self.cluster.address]
        self._driver = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def _on_request(self, request):
        with self._lock:
            is_target = self._is_armed and request.method == "PUT" and "/shards/" in request.path
            self._is_armed &= not is_target
        if is_target:
            self._uploads.put((request, released := threading.Event()))
            released.wait(60)
        with self._lock:
            if self.random.random() >= self._store_fault_rate:
                return None
            fault = self.random.choice([f for f in STORE_FAULTS if f != "cut" or request.method == "GET"])
            self.fired[fault] += 1
            return fault

    def _strike(self, fault):
        while True:
            self._is_armed = True
            cli.wait_until(lambda: not self._uploads.empty() or self._driver.poll() is not None, 400)
            assert not self._uploads.empty(), f"the job ended before {fault!r}: {self._driver.communicate()}"
            request, released = self._uploads.get()
            try:
                uploader = self.cluster.sender(request)
                if uploader and uploader[1] not in self._leftovers:  # Else an earlier fault has taken it.
                    getattr(self, f"_{fault.replace(' ', '_')}")(*uploader)
                    self.fired[fault] += 1
                    return
            finally:
                released.set()

    def _kill_worker(self, node, worker):
        worker.kill()

    def _pause_worker(self, node, worker):
        """It stays paused until the job has ended, so only its retry can win."""
        self._resume()
        worker.suspend()
        self._paused = worker

    def _resume(self):
        if self._paused:
            with contextlib.suppress(psutil.Error):
                self._paused.resume()

    def _kill_node(self, node, worker):
        self.cluster.remove_node(node)
        self.cluster.add_node()

    def _slow_link(self, node, worker):
        self.cluster.slow_down(node)

    def _partition_briefly(self, node, worker):
        self._partition(node, lambda: time.sleep(_BRIEF_SECONDS) or self.cluster.connect(node))

    def _partition_for_long(self, node, worker):
        def come_back():
            time.sleep(_LONG_SECONDS)
            self.cluster.connect(node)
            time.sleep(_BRIEF_SECONDS)  # Its worker may yet write what another has done since.
            self._kill_node(node, worker)

        self._partition(node, come_back)

    def _partition(self, node, heal):
        self.cluster.disconnect(node)
        self._partitions.append(threading.Thread(target=heal))
        self._partitions[-1].start()

    def _outlast_partitions(self):
        while self._partitions:
            self._partitions.pop().join()

    def _kill_driver(self, node, worker):
        self._driver.kill()
        self._driver.communicate()
        self._start()

    def _kill_head(self, node, worker):
        self._lose_patience()
        self.cluster.head.kill()
        self._outlast_head()

    def _pause_head(self, node, worker):
        """Its ports still take connections."""
        self._lose_patience()
        for process in family(self.cluster.head.process.pid):
            with contextlib.suppress(psutil.Error):
                process.suspend()
        self._outlast_head()

    def _lose_patience(self):
        if self._is_impatient:
            self._driver.send_signal(signal.SIGUSR1)

    def _outlast_head(self):
        """The job may finish on the workers that it has. If not, it must say why and end."""
        out, err = self._driver.communicate(timeout=240)
        assert self._driver.returncode == 0 or "Start the cluster again" in err, out + err
        assert json.loads(out)["status"] == {0: "done", 1: "failed"}[self._driver.returncode]
        print(f"Without a head: {err.splitlines()[-1]}")
        self._outlast_partitions()
        self.cluster.kill()
        self.cluster.start()
        self._start()
