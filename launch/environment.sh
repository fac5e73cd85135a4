# shellcheck shell=bash
# The other scripts here read this file first, with $project set. Load your site's modules in it:
#   module load cuda/12.9 openmpi

# An environment that is already active wins over the project's own, unless it lacks distamp.
if [[ -x ${project:?}/.venv/bin/distamp ]] && ! command -v distamp >/dev/null; then
    PATH=$project/.venv/bin:$PATH
fi

fail() {
    echo "error: $*" >&2
    exit 2
}

require_count() {
    [[ $2 =~ ^[1-9][0-9]{0,6}$ ]] || fail "$1 should be a whole number from 1, not '$2'"
}

require_distamp() {
    command -v horovodrun >/dev/null ||
        fail "there is no horovodrun on PATH; activate your environment, or make one with 'make setup' or 'distamp setup'"
}
