#!/bin/sh
# The downloaded models in /var/cache/private/skimd stay.
set -eu
if [ "$1" = purge ]; then
    rm -f "${DPKG_ROOT-}"/etc/skimd/api-key "${DPKG_ROOT-}"/etc/systemd/system/*.wants/skimd[.@]*
fi
if [ -z "${DPKG_ROOT-}" ] && [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
fi
