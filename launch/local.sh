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
exec horovodrun -np "$ranks" python "$project/train.py" "$@"
