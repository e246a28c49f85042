package reload

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	"github.com/consulhook/consulhook/internal/textfile"
)

// TLSFiles are the files of one side of a connection. Each may be empty.
type TLSFiles struct {
	Cert, Key string
	// CA is a file of the authorities that the other side is checked against.
	// CAFolder is a folder of such files, and counts only if CA is empty.
	CA, CAFolder string
}

// TLS is the current content of [TLSFiles]. The certificate and the CAs are
// reloaded apart, so that a fault in one does not hold the other back.
type TLS struct {
	certificate *atomic.Pointer[tls.Certificate]
	authorities *atomic.Pointer[x509.CertPool]
}

// TLS loads the files. Logs and metrics call them name-cert and name-ca.
func (w *Watcher) TLS(name string, files TLSFiles) (_ *TLS, err error) {
	t := &TLS{new(atomic.Pointer[tls.Certificate]), new(atomic.Pointer[x509.CertPool])}
	if (files.Cert == "") != (files.Key == "") {
		return nil, errors.New("a certificate and its key go together, but only one is set")
	}
	if files.Cert != "" {
		if t.certificate, err = watch(w, name+"-cert", files.Cert, readFiles(files.Cert, files.Key), parseKeyPair); err != nil {
			return nil, err
		}
	}
	read := readFiles(files.CA)
	if files.CA == "" {
		read = readFolder(files.CAFolder)
	}
	if path := cmp.Or(files.CA, files.CAFolder); path != "" {
		if t.authorities, err = watch(w, name+"-ca", path, read, parseAuthorities); err != nil {
			return nil, err
		}
	}
	return t, nil
}

// Client returns the settings for one new connection to a server.
func (t *TLS) Client() *tls.Config {
	config := &tls.Config{MinVersion: tls.VersionTLS12, RootCAs: t.authorities.Load()}
	if certificate := t.certificate.Load(); certificate != nil {
		config.Certificates = []tls.Certificate{*certificate}
	}
	return config
}

// Server returns settings that use the current files at each handshake. With
// CAs, they check client certificates as auth says. protocols are offered through ALPN.
func (t *TLS) Server(auth tls.ClientAuthType, protocols ...string) *tls.Config {
	return &tls.Config{MinVersion: tls.VersionTLS12, NextProtos: protocols, GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		config := t.Client()
		config.NextProtos = protocols
		if config.RootCAs != nil {
			config.ClientAuth, config.ClientCAs = auth, config.RootCAs
		}
		return config, nil
	}}
}

func readFiles(paths ...string) func() ([]string, error) {
	return func() (texts []string, err error) {
		texts = make([]string, len(paths))
		for i, path := range paths {
			if texts[i], err = textfile.Read(path); err != nil {
				return nil, err
			}
		}
		return texts, nil
	}
}

func readFolder(folder string) func() ([]string, error) {
	return func() ([]string, error) {
		var paths []string
		// The separator makes WalkDir follow a folder that is a symlink.
		err := filepath.WalkDir(folder+string(filepath.Separator), func(path string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() {
				paths = append(paths, path)
			}
			return err
		})
		if err != nil {
			return nil, err
		}
		return readFiles(paths...)()
	}
}

func parseKeyPair(texts []string, _ *tls.Certificate) (*tls.Certificate, time.Time, error) {
	chain, err := parseCertificates(texts[0])
	if err != nil {
		return nil, time.Time{}, err
	}
	pair, err := tls.X509KeyPair([]byte(texts[0]), []byte(texts[1]))
	if err != nil {
		return nil, time.Time{}, fmt.Errorf("with its key: %w", err)
	}
	return &pair, chain[0].NotAfter, nil
}

func parseAuthorities(texts []string, _ *x509.CertPool) (pool *x509.CertPool, expires time.Time, err error) {
	authorities, err := parseCertificates(strings.Join(texts, "\n"))
	pool = x509.NewCertPool()
	for _, authority := range authorities {
		pool.AddCert(authority)
		if authority.NotAfter.After(expires) {
			expires = authority.NotAfter
		}
	}
	return pool, expires, err
}

// parseCertificates is stricter than crypto/tls, which takes the first part of a half-written file for the whole.
func parseCertificates(text string) (certificates []*x509.Certificate, err error) {
	blocks := 0
	block, rest := pem.Decode([]byte(text))
	for ; block != nil; block, rest = pem.Decode(rest) {
		blocks++
		// The file may hold a key too, and a system's bundle an old CA that Go cannot read.
		if certificate, err := x509.ParseCertificate(block.Bytes); err == nil {
			certificates = append(certificates, certificate)
		}
	}
	switch {
	case blocks < strings.Count("\n"+text, "\n-----BEGIN "):
		return nil, errors.New("a PEM block is cut short or damaged")
	case len(certificates) == 0:
		return nil, errors.New("no certificate in PEM was found")
	}
	return certificates, nil
}
