package agentproc

import (
	"cmp"
	"fmt"
	"syscall"
)

// FreePorts returns n free loopback ports. Until this process ends, the kernel
// picks them for nobody else, so a server that restarts gets its port back.
func FreePorts(n int) (ports []int, err error) {
	ports = make([]int, n)
	for i := range ports {
		if ports[i], err = reservePort(); err != nil {
			return nil, fmt.Errorf("finding a free port: %w", err)
		}
	}
	return ports, nil
}

// reservePort leaves a socket bound but not listening. SO_REUSEADDR lets a server listen beside it.
func reservePort() (int, error) {
	socket, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	reuseErr := syscall.SetsockoptInt(socket, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1)
	bindErr := syscall.Bind(socket, &syscall.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}})
	address, err := syscall.Getsockname(socket)
	if err := cmp.Or(reuseErr, bindErr, err); err != nil {
		syscall.Close(socket)
		return 0, err
	}
	return address.(*syscall.SockaddrInet4).Port, nil
}
