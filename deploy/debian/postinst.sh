#!/bin/sh
# Makes an API key if there is none, and restarts what was running. It enables and starts nothing.
set -eu
[ "$1" = configure ] || exit 0

key=${DPKG_ROOT-}/etc/skimd/api-key
if [ ! -e "$key" ]; then
    (umask 077 && od -An -N24 -tx1 -w24 /dev/urandom | tr -d ' ' >"$key")
fi
if [ -z "${DPKG_ROOT-}" ] && [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
    systemctl try-restart --no-block skimd.service 'skimd@*.service' || true
fi
