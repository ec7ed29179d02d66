#!/bin/bash
# The little of DevStack that the plugin touches, for tests with no checkout.
# shellcheck disable=SC2034  # The plugin reads these variables.

ENABLED_SERVICES=n-api,n-cpu,n-cond,n-sch
GLOBAL_VENV=True
declare -A PROJECT_VENV

function define_plugin {
    :
}

function enable_plugin {
    :
}

function disable_service {
    :
}

function warn {
    echo "[WARNING] $2"
}

function die {
    echo "[ERROR] ${*:2}" >&2
    exit 1
}

function conductor_conf {
    echo "$NOVA_CONF_DIR/nova_cell$1.conf"
}

function setup_develop {
    "$PIP_VIRTUAL_ENV/bin/pip" install -e "$1"
}

function pip_uninstall {
    "$PIP_VIRTUAL_ENV/bin/pip" uninstall -y "$1"
}

function trueorfalse {
    case ${!2:-} in
        1 | yes | true | True) echo True ;;
        0 | no | false | False) echo False ;;
        *) echo "$1" ;;
    esac
}

function is_service_enabled {
    local name
    for name in "$@"; do
        if [[ ,$ENABLED_SERVICES, == *,$name,* ]]; then
            return 0
        fi
    done
    return 1
}

function iniget {
    sed -n "/^\[$2\]/,/^\[/ s/^$3 *= *//p" "$1"
}

function inidelete {
    sed -i "/^\[$2\]/,/^\[/ { /^$3 *=/ d }" "$1"
}

function iniset {
    touch "$1"
    grep -q "^\[$2\]" "$1" || printf '\n[%s]\n' "$2" >> "$1"
    inidelete "$1" "$2" "$3"
    sed -i "/^\[$2\]/ a $3 = $4" "$1"
}

# Print the body of one [[...]] section of local.conf.
function local_conf_section {
    awk -v wanted="[[$1]]" '/^\[\[/ { on = $0 == wanted; next } on' \
        "$TOP_DIR/local.conf"
}

function merge_local_conf {
    # shellcheck disable=SC2016  # The name is literal in local.conf.
    local_conf_section 'post-config|$NOVA_CONF' >> "$NOVA_CONF"
}

function create_nova_conf {
    local cell
    iniset "$NOVA_CONF" DEFAULT debug False
    if is_service_enabled n-cond; then
        for cell in $(seq 1 "$NOVA_NUM_CELLS"); do
            iniset "$(conductor_conf "$cell")" DEFAULT debug False
        done
    fi
}

function run_phase {
    # shellcheck disable=SC1091
    if [[ $1 == source ]]; then
        source "$PLUGIN_DIR/devstack/settings"
    else
        source "$PLUGIN_DIR/devstack/plugin.sh" "$@"
    fi
}

eval "$(local_conf_section 'local|localrc')"
NOVA_NUM_CELLS=${NOVA_NUM_CELLS:-1}
PROJECT_VENV["nova"]=$DEST/nova.venv
