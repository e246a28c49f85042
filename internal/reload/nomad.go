package reload

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"net/http"
	"strings"

	"github.com/hashicorp/nomad/api"
)

// Nomad returns a copy of config whose HTTP client follows the certificate files that config names.
func (w *Watcher) Nomad(config *api.Config) (*api.Config, error) {
	own := *config
	if !strings.HasPrefix(strings.ToLower(config.Address), "https://") {
		return &own, nil
	}
	settings := cmp.Or(config.TLSConfig, &api.TLSConfig{})
	files, err := w.TLS("nomad", TLSFiles{Cert: settings.ClientCert, Key: settings.ClientKey, CA: settings.CACert, CAFolder: settings.CAPath})
	if err != nil {
		return nil, fmt.Errorf("loading the certificates that the NOMAD_* variables name: %w", err)
	}
	template := http.DefaultTransport.(*http.Transport).Clone()
	// HTTP/1, as in Nomad's own client.
	template.Protocols, template.TLSNextProto, template.MaxIdleConnsPerHost = new(http.Protocols), nil, idleToNomad
	template.Protocols.SetHTTP1(true)
	template.TLSClientConfig = &tls.Config{ServerName: settings.TLSServerName, InsecureSkipVerify: settings.Insecure}
	own.HttpClient = &http.Client{Transport: files.Transport(template)}
	return &own, nil
}

// idleToNomad spares handshakes, and leaves most of the 100 connections that Nomad allows one address.
const idleToNomad = 8
