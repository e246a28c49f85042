package main

import (
	"bufio"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"syscall"
)

// execProbe is a command to wrap. It prints its token at the start and on each
// signal, and exits with the number that it reads from stdin. SIGTERM ends it,
// unless it is told to be "stubborn".
func execProbe() {
	report := func(event string) {
		token := os.Getenv("CONSUL_HTTP_TOKEN")
		if stored, err := os.ReadFile(os.Getenv("CONSUL_HTTP_TOKEN_FILE")); err == nil {
			token = string(stored)
		}
		fmt.Printf("%s|%d|%s\n", event, os.Getpid(), token)
	}
	signals := make(chan os.Signal, 16)
	signal.Notify(signals, syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGALRM, syscall.SIGTERM)
	report("start")
	go func() {
		for input := bufio.NewScanner(os.Stdin); input.Scan(); {
			code, _ := strconv.Atoi(input.Text())
			os.Exit(code)
		}
	}()
	for caught := range signals {
		report(caught.String())
		if caught == syscall.SIGTERM && !slices.Contains(os.Args, "stubborn") {
			return
		}
	}
}
