#!/bin/bash
# DevStack sources this file once per phase: plugin.sh MODE [PHASE]

# shellcheck source=devstack/lib/saferaces
source "$SAFERACES_DIR/devstack/lib/saferaces"

if saferaces_is_controller; then
    case "$1 ${2:-}" in
        "stack install")
            echo_summary "Installing nova-saferaces"
            install_saferaces
            ;;
        "stack post-config")
            echo_summary "Configuring nova-saferaces"
            configure_saferaces
            ;;
        "stack extra")
            verify_saferaces
            ;;
        "stack test-config")
            probe_saferaces
            ;;
        "unstack ")
            # The plugin has no process of its own. Its settings stay, so
            # that a Nova started again by hand is still protected.
            ;;
        "clean ")
            cleanup_saferaces
            ;;
    esac
fi
