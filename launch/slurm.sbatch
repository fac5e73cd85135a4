#!/usr/bin/env bash
# Trains with one task a GPU. Preempted, or warned of its time limit, it saves, requeues itself and goes on.
#   sbatch [-N 4] --gpus-per-node=8 [-t 12:00:00] launch/slurm.sbatch [train.py arguments]
#   sbatch --gres=gpu:1 --array=0-2 launch/slurm.sbatch [train.py arguments] --sweep optimizer.lr={0.1,0.2,0.4}
# Submit it from the project's root. DISTAMP_CONTAINER=image.sif runs it in Apptainer, and any other image in Pyxis.
# Name no GPU count below: Slurm would add it to a --gres or --gpus-per-node that you pass, or refuse the two together.
#SBATCH --job-name=distamp
#SBATCH --nodes=1
#SBATCH --cpus-per-gpu=8
#SBATCH --mem-per-cpu=3G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --output=slurm-%j.out
#SBATCH --open-mode=append
set -euo pipefail
default_gpus=4
job='' is_warned='' is_terminated=''
# shellcheck disable=SC2329  # the traps call it
ask_to_stop() { [[ -z $job ]] || kill -USR1 "$job" 2>/dev/null || true; }
trap 'is_warned=1; ask_to_stop' USR1
project=$PWD  # $0 is Slurm's copy of this file
[[ -f train.py && -f launch/environment.sh ]] || { echo "error: submit from the project's root, not $PWD" >&2; exit 2; }
# shellcheck source=launch/environment.sh
source launch/environment.sh
[[ ${SLURM_JOB_ID-} ]] || fail "submit this file with sbatch"
image=${DISTAMP_CONTAINER-}
[[ $image ]] || require_distamp

# The run. A requeued job keeps its id, and so its run.
id=$SLURM_JOB_ID arguments=()
export DISTAMP_RUN_DIR=runs/job-${SLURM_ARRAY_JOB_ID:-$id} DISTAMP_STOP_FILE=$project/.stopped-$id
while (($#)) && [[ $1 != --sweep ]]; do
    if [[ ${SLURM_ARRAY_TASK_ID-} && $1 == run_dir=?* ]]; then
        DISTAMP_RUN_DIR=${1#run_dir=}  # the folder for the array's runs
    else
        arguments+=("$1")
    fi
    shift
done
if [[ ${SLURM_ARRAY_TASK_ID-} ]]; then
    # One task has the array's own number as its job id, and requeueing that number would requeue them all.
    id=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID name=$SLURM_ARRAY_TASK_ID override=()
    if (($#)); then
        shift
        ((SLURM_ARRAY_TASK_MAX < $#)) || fail "--sweep has $# overrides; submit it with --array=0-$(($# - 1))"
        [[ -z $(printf '%q\n' "$@" | sort | uniq -d) ]] || fail "--sweep names an override twice"
        shift "$SLURM_ARRAY_TASK_ID"
        [[ $1 == [[:alpha:]_]*=* ]] || fail "only key=value can follow --sweep, not '$1'"
        override=("$1") name=${1//%/%25} name=${name//\//%2F}
        (($(wc -c <<<"$name") < 256)) || name=$SLURM_ARRAY_TASK_ID  # too long for a folder's name
    fi
    # As an argument too, or a config that names a run_dir would send all tasks to one run.
    DISTAMP_RUN_DIR+=/$name
    [[ ${override[0]-} == run_dir=* ]] || override+=("run_dir=$DISTAMP_RUN_DIR")
    arguments+=("${override[@]}")
elif (($#)); then
    fail "--sweep needs a task for each override; submit it with --array=0-$(($# - 2))"
fi

# The layout. The tasks follow the GPUs, however those were asked for, and share the node's cores.
nodes=$SLURM_JOB_NUM_NODES tasks=${SLURM_GPUS_ON_NODE:-0} srun=(srun --kill-on-bad-exit=1)
if ((tasks)); then
    total=${SLURM_GPUS:-0}  # from --gpus, which may name a type first
    ((nodes == 1 || ${total##*:} == 0 || ${total##*:} == tasks * nodes)) ||
        fail "the nodes' GPU counts differ; use --gpus-per-node"
    srun+=(--gres="gpu:$tasks")
elif [[ ${SLURM_GPUS_PER_NODE-} == 0 ]]; then
    tasks=${SLURM_NTASKS_PER_NODE:-1}
else
    echo "job $id asked for no GPUs, so it goes back to the queue for $default_gpus on each node"
    trap '' TERM  # Slurm ends a job that is requeued, and two commands must follow
    scontrol requeuehold "$id"
    scontrol update JobId="$id" Gres="gpu:$default_gpus" MinCPUsNode=$((default_gpus * ${SLURM_CPUS_PER_GPU:-8})) || {
        scancel "$id"
        fail "Slurm refuses that; submit the job with --gpus-per-node=N, which is 0 for CPUs"
    }
    exec scontrol release "$id"
fi
# srun would read these as requests of its own, which contradict the layout.
unset SLURM_GPUS SLURM_GPUS_PER_{NODE,TASK,SOCKET} SLURM_{CPUS,NTASKS}_PER_GPU SLURM_TRES_PER_TASK

# The launcher. srun needs a plugin that works here and that the MPI speaks, and Open MPI 5 speaks only PMIx.
export OMPI_MCA_pml=${OMPI_MCA_pml:-ob1}  # as under horovodrun, also for a program that starts MPI before distamp does
plugin=${SLURM_MPI_TYPE:-pmix} small_step=(srun --nodes=1 --ntasks=1 --overlap --gres=none --mem=0 --quiet)
if [[ $plugin != pmix* && -z $image && $(mpirun --version 2>&1) =~ \(Open\ MPI\)\ [5-9] ]]; then
    plugin=none
fi
if [[ $plugin != none ]] && "${small_step[@]}" --mpi="$plugin" true 2>/dev/null; then
    srun+=(--mpi="$plugin" --ntasks=$((tasks * nodes)) --ntasks-per-node="$tasks")
    srun+=(--cpus-per-task=$((SLURM_CPUS_ON_NODE / tasks)))
    if [[ $image == *.sif || -d $image ]]; then
        srun+=(apptainer exec --nv --bind "$project" --pwd "$project" "$image")
    elif [[ $image ]]; then
        srun+=(--container-image="$image" --container-workdir="$project")
        srun+=(--container-mounts="$project:$project${DISTAMP_MOUNTS:+,$DISTAMP_MOUNTS}")
    fi
    launch=("${srun[@]}" python train.py)
    trap 'is_terminated=1' TERM  # Slurm sends it to the ranks too, and this shell waits while they save
else
    [[ -z $image ]] || fail "a container needs srun --mpi=pmix, which this Slurm lacks; unset DISTAMP_CONTAINER"
    echo "this Slurm has no MPI plugin that fits, so mpirun starts the ranks"
    hosts=$(scontrol show hostnames | sed "s/$/:$tasks/" | paste -sd,)
    # On TERM, mpirun and its daemons would kill the ranks before they have saved. They get USR1 instead.
    shield='python -m distamp.cluster.block_sigterm'
    export PRTE_MCA_prte_launch_agent="$shield prted" OMPI_MCA_orte_launch_agent="$shield orted"
    read -ra launch <<<"$shield launch/mpi.sh -H $hosts --"
    trap 'is_terminated=1; ask_to_stop' TERM
    # Slurm tells only a job's steps of a preemption, and mpirun is none.
    { "${small_step[@]}" --mpi=none sleep infinity 2>/dev/null || kill -TERM $$ 2>/dev/null; } &
fi

rm -f "$DISTAMP_STOP_FILE"
[[ -z $is_warned ]] || fail "the time limit's warning came before the start; ask for more time"
"${launch[@]}" "${arguments[@]}" &
job=$!
# A signal ends a wait early, with a status above 128.
while status=0; wait "$job" || status=$?; ((status > 128)) && kill -0 "$job" 2>/dev/null; do :; done
job=''

# The requeue. A file says why the run stopped, since an exit status would not survive.
reason=$(cat "$DISTAMP_STOP_FILE" 2>/dev/null || true)
rm -f "$DISTAMP_STOP_FILE"
[[ $reason || $status != 0 ]] || exit 0
listing=$(squeue --noheader --jobs="$id" --Format=State,PreemptTime)
read -r state preempted_at <<<"$listing"
# After TERM or INT, somebody wants the job to end, unless it is being preempted. A cancelled job is not running.
if [[ $state == RUNNING ]] && [[ $preempted_at == [0-9]* ||
    ($status == 0 && -z $is_terminated && $reason =~ ^(SIGUSR1|cluster.time_limit)$) ]]; then
    echo "requeueing job $id"
    scontrol requeue "$id"
fi
exit "$status"
