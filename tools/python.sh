# shellcheck shell=bash
# Sourced by the tools that make a virtual environment.
# PYTHON names the interpreter, if the search below is not to pick one.

function fail {
    echo "$0: $*" >&2
    exit 2
}

function suits_nova {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

function make_venv {
    # The pins were made on 3.11, so the nearest release goes first.
    local candidates=(python3.11 python3.12 python3.13 python3) python
    if [[ -n ${PYTHON:-} ]]; then
        candidates=("$PYTHON")
    fi
    for python in "${candidates[@]}"; do
        if suits_nova "$python"; then
            "$python" -m venv --clear "$(pwd -P)/$1" ||
                fail "cannot make $1. On Debian and Ubuntu, install python3-venv."
            return
        fi
    done
    fail "Nova 34 needs Python 3.11 or later; tried ${candidates[*]}." \
        "Set PYTHON to one."
}
