#!/bin/bash
# SOURCE=/scratch/demos CORPUS=/scratch/corpus sbatch cluster/slurm/rollmill.sbatch cluster/jobs/convert.yaml
#
# Submit from a shell in which rollmill and ray are on the PATH, installed on a disk that the nodes share.
#SBATCH --job-name=rollmill
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=08:00:00
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --signal=B:TERM@120
set -euo pipefail

job=${1:?Give a job file.}
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
head=$(hostname)
address="$head:6379"

# This script runs on the first node, and so do the head and the driver. Slurm ends every node with the job.
ray start --head --port=6379 --include-dashboard=false --num-cpus=$((SLURM_CPUS_ON_NODE - 1))
if ((SLURM_JOB_NUM_NODES > 1)); then
    others=$((SLURM_JOB_NUM_NODES - 1))
    srun --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" --cpus-per-task="$SLURM_CPUS_ON_NODE" \
        --no-kill --kill-on-bad-exit=0 ray start --address="$address" --block &
fi

# It uses the nodes as they join. With exec, Slurm's signal before the time is up reaches it, and it commits.
exec rollmill run "$job" --address "$address" --json
