#!/usr/bin/env bash
# Trains on this machine: one rank a GPU, or two on the CPU where there is none.
#   launch/local.sh [-n RANKS] [train.py arguments]
set -euo pipefail
project=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=launch/environment.sh
source "$project/launch/environment.sh"
require_distamp

if [[ ${1-} == -n || ${1-} == -np ]]; then
    ranks=${2-}
    require_count -n "$ranks"
    shift 2
else
    ranks=$(python -m distamp.cluster.hardware)
fi

# mpirun passes on whole lines only, so rank 0 draws the live bar straight on this terminal.
if [[ -t 1 ]]; then
    { DISTAMP_TERMINAL=$(tty <&3); } 3>&1
    export DISTAMP_TERMINAL
fi
# horovodrun puts a tag before each line, so it serves only the MPIs that mpi.sh does not know.
case $(mpirun --version 2>&1) in
    *'Open MPI'* | *HYDRA*) exec "$project/launch/mpi.sh" -H "localhost:$ranks" -- "$@" ;;
    *) exec horovodrun -np "$ranks" python "$project/train.py" "$@" ;;
esac
