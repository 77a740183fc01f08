"""A Ray cluster whose workers are hosts of their own, each with its own address, name and temporary disk.

The tests must run in an empty network namespace, so that nothing here touches the machine's network or can leave it.
"""

import itertools
import os
import socket
import subprocess

from support.cli import wait_until
from support.cluster import PROGRAMS, Cluster, family, is_working

HEAD = "10.77.0.1"
_BRIDGE = "switch"
# Run in the host's new namespaces. Its end of the link is put there from outside.
_BOOT = """
set -e
address=$1 name=$2; shift 2
mount -t tmpfs tmpfs /tmp; cd /tmp; mkdir "$HOME"; echo '{}' > "$HOME/ray_bootstrap_config.yaml"
hostname "$name"
until ip link show eth0 > /dev/null 2>&1; do sleep 0.05; done
ip address add "$address/16" dev eth0; ip link set eth0 up; ip link set lo up
exec "$@"
"""


def _run(command):
    subprocess.run(command.split(), check=True)


def make_network():
    assert not any(name.startswith(("eth", "en", "wl")) for _, name in socket.if_nameindex()), "see docs/develop.md"
    assert not subprocess.check_output(["ip", "route"]), "run the tests under `unshare --map-root-user --net`"
    _run("ip link set lo up")
    _run(f"ip link add {_BRIDGE} address 02:00:00:00:00:01 type bridge")  # Or it takes that of a link which may go.
    _run(f"ip address add {HEAD}/16 dev {_BRIDGE}")
    _run(f"ip link set {_BRIDGE} up")


class Hosts(Cluster):
    """The head, the driver and the store share this host."""

    host = HEAD

    def __init__(self, workers):
        super().__init__(workers)
        self.client_environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # As it is by default on Linux.
        self._numbers = itertools.count()

    def add_node(self):
        number = next(self._numbers)
        address, name = f"10.77.{1 + number // 250}.{1 + number % 250}", f"host{number}"
        node = self._launch(
            *("unshare", "--net", "--mount", "--uts", "sh", "-c", _BOOT, "boot", address, name),
            *(PROGRAMS / "ray", "start", "--block", f"--address={self.address}", f"--node-ip-address={address}"),
            *("--num-cpus=1", "--object-store-memory=100000000", "--disable-usage-stats"),
            HOME="/tmp/home",
            TMPDIR="/tmp",
        )
        node.address, node.link = address, name
        wait_until(lambda: os.readlink(f"/proc/{node.process.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
        _run(f"ip link add {name} type veth peer name eth0 netns {node.process.pid}")
        _run(f"ip link set {name} master {_BRIDGE} up")
        self.workers.append(node)
        return node

    def sender(self, request):
        """A host has one core, and so one worker that is busy."""
        for node in self.workers:
            if node.address == request.client_host:
                for process in family(node.process.pid):
                    if is_working(process):
                        return node, process
        return None

    def disconnect(self, node):
        _run(f"ip link set {node.link} nomaster")  # Packets vanish, and neither end is told.

    def connect(self, node):
        _run(f"ip link set {node.link} master {_BRIDGE}")

    def slow_down(self, node):
        """It stays slow for as long as it lives."""
        _run(f"tc qdisc replace dev {node.link} root tbf rate 2mbit burst 16kb latency 400ms")
