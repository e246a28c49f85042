#!/bin/sh
# Enables the proxy's socket wherever the proxy is enabled. It starts nothing: a running
# proxy may hold the port itself, and its next restart starts the socket.
command -v systemctl >/dev/null || exit 0
if systemctl --root="${DPKG_ROOT:-/}" --quiet is-enabled consulhook-proxy.service; then
	systemctl --root="${DPKG_ROOT:-/}" enable consulhook-proxy.socket || true
fi
if [ -z "${DPKG_ROOT:-}" ] && [ -d /run/systemd/system ]; then
	systemctl daemon-reload || true
fi
