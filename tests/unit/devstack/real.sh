#!/bin/bash
# Load DevStack's own functions from $TOP_DIR, in the order that stack.sh does.
# shellcheck disable=SC1090,SC1091,SC2034  # DevStack is not in this tree.

source "$TOP_DIR/functions"
extract_localrc_section "$TOP_DIR/local.conf" "$TOP_DIR/localrc" \
    "$TOP_DIR/.localrc.auto"
source "$TOP_DIR/stackrc"
for library in database rpc_backend apache tls keystone nova placement; do
    source "$TOP_DIR/lib/$library"
done
initialize_database_backends
define_database_baseurl
RABBIT_USERID=stackrabbit
RABBIT_HOST=$SERVICE_HOST

# In place of the clone that fetch_plugins makes.
GITDIR["nova-saferaces"]=$PLUGIN_DIR

# These two would reconfigure this machine's Apache and RabbitMQ.
function write_uwsgi_config {
    :
}

function rpc_backend_add_vhost {
    :
}

function merge_local_conf {
    merge_config_group "$TOP_DIR/local.conf" post-config
}
