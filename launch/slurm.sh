#!/usr/bin/env bash
# Run uniter under DeepSpeed as a Slurm job, which requeues itself until the run is finished.
#
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 --time=24:00:00 \
#       launch/slurm.sh pretrain all-data-base [key=value ...]
#
# Five minutes before the time limit, Slurm sends SIGUSR1 to the ranks, which save and exit with 75.
#SBATCH --job-name=uniter
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

: "${SLURM_JOB_ID:?submit this script with sbatch}"
: "${SLURM_NTASKS_PER_NODE:?give sbatch --ntasks-per-node, one for each GPU}"

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export LOCAL_SIZE=$SLURM_NTASKS_PER_NODE LOCAL_WORLD_SIZE=$SLURM_NTASKS_PER_NODE
cpus=${SLURM_CPUS_PER_TASK:-1}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$cpus}

# SIGTERM comes from scancel, or from pre-emption, where Slurm does the requeueing. The trap runs
# once the ranks have saved.
trap 'exit 143' TERM

# Each task is a rank, with no launcher in between to lose a signal or a status. Killing the others
# at the first bad exit would turn 75 into 137, so they get a minute to follow.
# shellcheck disable=SC2016  # each task expands its own variables
as_rank='RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS exec "$@"'
status=0
srun --cpus-per-task="$cpus" --kill-on-bad-exit=0 --wait=60 \
    bash -c "$as_rank" rank "${PYTHON:-python3}" -u -m uniter "$@" || status=$?

# A time limit too short for start-up also gives 75, each time.
if ((status == 75 && ${SLURM_RESTART_COUNT:-0} < ${MAX_REQUEUES:=100})); then
    scontrol requeue "$SLURM_JOB_ID"
elif ((status == 75)); then
    echo "The job has had its MAX_REQUEUES=$MAX_REQUEUES requeues. Submit it again to go on." >&2
fi
exit "$status"
