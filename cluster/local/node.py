"""One more Ray node on this machine, on loopback, until this process ends.

`ray start --address` only joins over a network interface, so this starts the node as `ray.cluster_utils` does.
"""

import argparse
import os
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("address", help="the head's HOST:PORT")
parser.add_argument("folder", help="for its sockets")
parser.add_argument("--num-gpus", type=int, default=0)
parser.add_argument("--tries", type=int, default=3)
arguments = parser.parse_args()

parameters = RayParams(
    gcs_address=arguments.address,
    node_ip_address="127.0.0.1",
    # Nodes that start together would choose the same names.
    raylet_socket_name=f"{arguments.folder}/raylet-{os.getpid()}-{arguments.tries}",
    plasma_store_socket_name=f"{arguments.folder}/plasma-{os.getpid()}-{arguments.tries}",
    num_cpus=1,
    num_gpus=arguments.num_gpus,
    object_store_memory=100_000_000,
    include_log_monitor=False,
    node_manager_port=0,
    min_worker_port=0,
    max_worker_port=0,
    dashboard_agent_listen_port=None,
)
try:
    node = Node(parameters, head=False, shutdown_at_exit=True, spawn_reaper=True)
except Exception:
    if arguments.tries <= 1:
        raise
    # A node gives its agents only 15 s to start, which a busy machine can miss.
    os.execv(sys.executable, [sys.executable, *sys.argv, f"--tries={arguments.tries - 1}"])
print("Ray runtime started.", flush=True)
signal.pause()
