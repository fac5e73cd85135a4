#!/usr/bin/env bash
# Trains with one task a GPU. Warned of its time limit, it saves, requeues itself and goes on.
#   sbatch [-N 4] [--gpus-per-node=8] [-t 12:00:00] launch/slurm.sbatch [train.py arguments]
# Submit it from the project's root. DISTAMP_CONTAINER=image.sif runs it in Apptainer, and any other image in Pyxis.
#SBATCH --job-name=distamp
#SBATCH --nodes=1
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --output=slurm-%j.out
#SBATCH --open-mode=append
set -euo pipefail
job='' is_warned=''
trap 'is_warned=1; [[ -z $job ]] || kill -USR1 "$job"' USR1
project=$PWD  # $0 is Slurm's copy of this file
[[ -f train.py && -f launch/environment.sh ]] || { echo "error: submit from the project's root, not $PWD" >&2; exit 2; }
# shellcheck source=launch/environment.sh
source launch/environment.sh
[[ ${SLURM_JOB_ID-} ]] || fail "submit this file with sbatch"

# The tasks follow the GPUs and share the node's cores, so --gpus-per-node alone changes the layout.
tasks=${SLURM_GPUS_ON_NODE:-0}
if ((tasks == 0)); then
    tasks=$SLURM_NTASKS_PER_NODE
    unset SLURM_GPUS_PER_NODE  # srun refuses a 0
fi
srun=(
    srun --mpi="${SLURM_MPI_TYPE:-pmix}" --kill-on-bad-exit=1 --ntasks=$((tasks * SLURM_JOB_NUM_NODES))
    --ntasks-per-node="$tasks" --cpus-per-task=$((SLURM_CPUS_ON_NODE / tasks))
)
image=${DISTAMP_CONTAINER-}
if [[ $image == *.sif || -d $image ]]; then
    srun+=(apptainer exec --nv --bind "$project" --pwd "$project" "$image")
elif [[ $image ]]; then
    srun+=(--container-image="$image" --container-workdir="$project")
    srun+=(--container-mounts="$project:$project${DISTAMP_MOUNTS:+,$DISTAMP_MOUNTS}")
else
    require_distamp
fi

# A requeued job keeps its id, and so its run. A file asks for the requeue, since an exit status would not survive.
export DISTAMP_RUN_DIR=runs/job-$SLURM_JOB_ID DISTAMP_STOP_FILE=$project/.stopped-$SLURM_JOB_ID
rm -f "$DISTAMP_STOP_FILE"
[[ -z $is_warned ]] || fail "the time limit's warning came before the start; ask for more time"
trap : TERM  # Slurm sends it to the ranks too, and this shell waits while they save
"${srun[@]}" python train.py "$@" &
job=$!
# A signal ends a wait early, with a status above 128.
while status=0; wait "$job" || status=$?; ((status > 128)) && kill -0 "$job" 2>/dev/null; do :; done
job=''

reason=$(cat "$DISTAMP_STOP_FILE" 2>/dev/null || true)
rm -f "$DISTAMP_STOP_FILE"
# Not after TERM or INT, by which somebody wants the job to end.
if ((status == 0)) && [[ $reason == SIGUSR1 || $reason == cluster.time_limit ]]; then
    echo "requeueing job $SLURM_JOB_ID"
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
