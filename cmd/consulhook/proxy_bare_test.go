package main

import (
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
)

// bareProxy is the program `bare-proxy LISTEN TARGET`, which benchmarks compare the proxy with.
func bareProxy() {
	listener, err := net.Listen("tcp", os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: os.Args[2]})
	// With the default of two idle connections, it would spend its time dialling.
	proxy.Transport = &http.Transport{MaxIdleConnsPerHost: 64}
	log.Print("listening")
	log.Fatal(http.Serve(listener, proxy))
}
