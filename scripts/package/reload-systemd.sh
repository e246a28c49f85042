#!/bin/sh
# Runs after the package is installed, upgraded or removed. It starts and stops nothing:
# Nomad has no Consul while the proxy is down, so the operator chooses that moment.
if [ -z "${DPKG_ROOT:-}" ] && [ -d /run/systemd/system ]; then
	systemctl daemon-reload || true
fi
