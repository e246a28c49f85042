#!/bin/sh
# Enables the proxy's socket wherever the proxy is enabled. It starts nothing: a running
# proxy may hold the port itself, and its next restart starts the socket.
command -v systemctl >/dev/null || exit 0
root=${DPKG_ROOT:-}
overrides=$root/etc/systemd/system/consulhook-proxy.socket.d
http_default=127.0.0.1:8510
grpc_default=127.0.0.1:8512

is_enabled() { systemctl --root="${root:-/}" --quiet is-enabled "$1"; }

# address VARIABLE DEFAULT: prints the address in proxy.env, as a socket unit spells it.
address() {
	printf '%s\n' "$1=$2" "$(cat "$root/etc/consulhook/proxy.env" 2>/dev/null)" | tr -d "\"' \t\r" |
		sed -n "s/^$1=//p" | tail -n 1 | sed -E 's/^localhost:/127.0.0.1:/; s/^(0\.0\.0\.0|\[::\])?://'
}

# With other addresses than the proxy's, the socket would not hold its port, or would keep it from binding.
give_socket_the_proxys_addresses() {
	http=$(address CONSULHOOK_LISTEN $http_default)
	grpc=$(address CONSULHOOK_GRPC_LISTEN $grpc_default)
	if [ "$http $grpc" = "$http_default $grpc_default" ] || [ -e "$overrides" ]; then
		return
	fi
	if printf '%s\n' "$http" "$grpc" | grep -qvE '^(([0-9.]+:|\[[0-9A-Fa-f:.]+\]:)?[0-9]+)?$'; then
		echo "consulhook: a socket unit takes no host name. Before you restart the proxy, give its IP addresses to consulhook-proxy.socket; that unit says how." >&2
		return
	fi
	mkdir -p "$overrides"
	{
		printf '%s\n' "# The addresses that /etc/consulhook/proxy.env had at the upgrade." "[Socket]" "ListenStream=" "ListenStream=$http"
		[ -z "$grpc" ] || echo "ListenStream=$grpc"
	} >"$overrides/override.conf"
	echo "consulhook: wrote the proxy's addresses to $overrides/override.conf"
}

if is_enabled consulhook-proxy.service && ! is_enabled consulhook-proxy.socket; then
	give_socket_the_proxys_addresses
	systemctl --root="${root:-/}" enable consulhook-proxy.socket || true
fi
if [ -z "$root" ] && [ -d /run/systemd/system ]; then
	systemctl daemon-reload || true
fi
