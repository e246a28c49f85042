#!/bin/sh
# Stops nothing: Nomad has no Consul without the proxy, so the operator chooses that moment.
if [ -z "${DPKG_ROOT:-}" ] && [ -d /run/systemd/system ]; then
	systemctl daemon-reload || true
fi
