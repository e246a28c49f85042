package testutil

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/shoenig/test/must"
)

// Authority is a certificate authority. Agents that join each other share one.
type Authority struct {
	// File holds its certificate.
	File        string
	certificate *x509.Certificate
	key         *ecdsa.PrivateKey
}

// NewAuthority writes a new authority's certificate into dir.
func NewAuthority(t testing.TB, dir, name string) *Authority {
	t.Helper()
	a := &Authority{certificate: certificateFor(name), key: newKey(t)}
	a.certificate.IsCA, a.certificate.BasicConstraintsValid = true, true
	a.certificate.KeyUsage |= x509.KeyUsageCertSign
	a.File, _ = a.sign(t, filepath.Join(dir, "ca"), a.certificate, a.key)
	return a
}

// Issue writes a certificate for the name and for 127.0.0.1, and its key, into dir.
func (a *Authority) Issue(t testing.TB, dir, name string) (certificateFile, keyFile string) {
	t.Helper()
	return a.sign(t, filepath.Join(dir, name), certificateFor(name), newKey(t))
}

// IssueUntil is [Authority.Issue] for a certificate that expires at the given time.
func (a *Authority) IssueUntil(t testing.TB, dir, name string, expires time.Time) (certificateFile, keyFile string) {
	t.Helper()
	template := certificateFor(name)
	template.NotAfter = expires
	return a.sign(t, filepath.Join(dir, name), template, newKey(t))
}

func (a *Authority) sign(t testing.TB, path string, template *x509.Certificate, key *ecdsa.PrivateKey) (certificateFile, keyFile string) {
	t.Helper()
	certificate, err := x509.CreateCertificate(rand.Reader, template, a.certificate, &key.PublicKey, a.key)
	must.NoError(t, err)
	private, err := x509.MarshalPKCS8PrivateKey(key)
	must.NoError(t, err)
	certificateFile, keyFile = path+".pem", path+"-key.pem"
	must.NoError(t, os.WriteFile(certificateFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}), 0o600))
	must.NoError(t, os.WriteFile(keyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private}), 0o600))
	return certificateFile, keyFile
}

func certificateFor(name string) *x509.Certificate {
	return &x509.Certificate{
		Subject:     pkix.Name{CommonName: name},
		DNSNames:    []string{name},
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore:   time.Now().Add(-time.Hour),
		NotAfter:    time.Now().Add(24 * time.Hour),
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
}

func newKey(t testing.TB) *ecdsa.PrivateKey {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must.NoError(t, err)
	return key
}
