#!/bin/sh
set -eu
if [ "$1" = remove ] && [ -z "${DPKG_ROOT-}" ] && [ -d /run/systemd/system ]; then
    systemctl stop skimd.socket skimd.service 'skimd@*.service' || true
fi
