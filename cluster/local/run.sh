#!/bin/bash
# cluster/local/run.sh [NODES]
#
# Starts MinIO and a Ray cluster of a head and NODES workers (3) on loopback, runs collect, convert and optimize on
# them, and removes everything again. It needs `rollmill[cluster]`, and `minio` on the PATH or in .s3/bin.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
PATH="$PATH:$here/../../.s3/bin"
for program in python ray rollmill minio; do
    command -v "$program" > /dev/null || { echo "Cannot find $program on the PATH." >&2; exit 1; }
done

folder=$(mktemp -d /tmp/rollmill-XXXXXX)  # Ray's sockets need a short path.
started=()
stop() {
    python - "${started[@]}" <<'END'
import contextlib, sys, psutil
for pid in sys.argv[1:]:
    with contextlib.suppress(psutil.Error):
        for process in [psutil.Process(int(pid)), *psutil.Process(int(pid)).children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()
END
    rm -rf "$folder"
}
trap stop EXIT

# start NAME COMMAND...: run it in the background, until this script ends.
start() {
    "${@:2}" > "$folder/$1.log" 2>&1 &
    started+=($!)
    disown
}
# await NAME COMMAND...: repeat the command until it succeeds.
await() {
    for _ in $(seq 300); do
        "${@:2}" 2> /dev/null && return
        sleep 0.5
    done
    echo "$1 did not start:" >&2
    cat "$folder/$1.log" >&2
    exit 1
}
free_port() { python -c 'import socket; s = socket.create_server(("127.0.0.1", 0)); print(s.getsockname()[1])'; }
random() { python -c 'import secrets; print(secrets.token_hex(16))'; }

# Everything stays on this machine. Without that file in its home, Ray's dashboard asks cloud services where it runs.
unset "${!AWS_@}" RAY_ADDRESS
echo '{}' > "$folder/ray_bootstrap_config.yaml"
export HOME=$folder PYTHONUNBUFFERED=1
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
export RAY_ENABLE_UV_RUN_RUNTIME_ENV=0 AWS_EC2_METADATA_DISABLED=true NO_GCE_CHECK=true
export MINIO_UPDATE=off MINIO_BROWSER=off MINIO_CALLHOME_ENABLE=off
RAY_AUTH_TOKEN=$(random) MINIO_ROOT_PASSWORD=$(random)
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN MINIO_ROOT_USER=rollmill
store=127.0.0.1:$(free_port) port=$(free_port) dashboard=$(free_port)

echo "Starting MinIO and Ray."
MINIO_ROOT_PASSWORD=$MINIO_ROOT_PASSWORD start minio minio server --quiet --address "$store" "$folder/store"
start head ray start --head --block --no-monitor --node-ip-address=127.0.0.1 --port="$port" --num-cpus=0 \
    --dashboard-host=127.0.0.1 --dashboard-port="$dashboard" --ray-client-server-port="$(free_port)" \
    --dashboard-agent-listen-port="$(free_port)" --min-worker-port=0 --max-worker-port=0 \
    --object-store-memory=100000000 --temp-dir="$folder/ray"
await head grep -q "Ray runtime started" "$folder/head.log"
for node in $(seq "${1:-3}"); do
    start "node-$node" python "$here/node.py" "127.0.0.1:$port" "$folder"
    await "node-$node" grep -q "Ray runtime started" "$folder/node-$node.log"
done

# The nodes were started without these. The jobs bring them along.
export AWS_ENDPOINT_URL=http://$store AWS_ACCESS_KEY_ID=$MINIO_ROOT_USER AWS_SECRET_ACCESS_KEY=$MINIO_ROOT_PASSWORD
await minio python -c 'import s3fs; s3fs.S3FileSystem().mkdir("lab")'

jobs=$here/../jobs
echo "Collecting, attached to the cluster."
EPISODES=2000 CORPUS=s3://lab/collected rollmill run "$jobs/collect.yaml" --address "127.0.0.1:$port"
echo "Converting, through the Jobs API."
SOURCE=s3://lab/collected CORPUS=s3://lab/corpus rollmill run "$jobs/convert.yaml" --submit "http://127.0.0.1:$dashboard"
echo "Optimizing."
CORPUS=s3://lab/corpus rollmill run "$jobs/optimize.yaml" --address "127.0.0.1:$port"
rollmill diff s3://lab/collected s3://lab/corpus --workers 0
