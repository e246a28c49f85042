package nodestatus

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/ledger"
)

const (
	socketName = "status.sock"
	timeout    = 10 * time.Second
)

// Serve sends a report to whoever connects to the socket in the state folder, until
// stop is called. Only the folder's owner can. The caller must have the ledger open.
func Serve(stateDir string, report func() Report) (stop func(), err error) {
	path := filepath.Join(stateDir, socketName)
	_ = os.Remove(path) // A crash may have left one. If it stays, Listen says so.
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o600); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	go func() {
		for {
			conn, err := listener.Accept()
			if errors.Is(err, net.ErrClosed) {
				return
			} else if err != nil {
				time.Sleep(time.Second) // It is out of file descriptors.
				continue
			}
			_ = conn.SetDeadline(time.Now().Add(timeout))
			_ = json.NewEncoder(conn).Encode(report()) // The caller has left.
			_ = conn.Close()
		}
	}()
	return func() { _ = listener.Close() }, nil
}

// Read asks the proxy that uses a state folder. If none answers, it reads the ledger, and counts that as a problem.
func Read(stateDir string) (report Report, err error) {
	socket, ledgerPath := filepath.Join(stateDir, socketName), filepath.Join(stateDir, ledger.Name)
	if _, err := os.Stat(ledgerPath); errors.Is(err, fs.ErrPermission) {
		return report, fmt.Errorf("%w; run this as the proxy's user, usually root", err)
	} else if err != nil {
		return report, fmt.Errorf("%w; --state-dir must be that of the proxy", err)
	}
	conn, err := net.DialTimeout("unix", socket, timeout)
	if err == nil {
		defer conn.Close()
		_ = conn.SetDeadline(time.Now().Add(timeout))
		err = json.NewDecoder(conn).Decode(&report)
	}
	if err != nil {
		statuses, damaged, readErr := consultoken.ReadStatuses(ledgerPath)
		if readErr != nil {
			return report, fmt.Errorf("no proxy answers (%w), and the ledger cannot be read: %w", err, readErr)
		}
		report = New(statuses, nil)
		report.Problems = []string{fmt.Sprintf("no proxy answers, so this is what the ledger says: %v", err)}
		for _, damage := range damaged {
			report.DamagedFiles = append(report.DamagedFiles, damage.Path)
		}
	}
	report.DamagedFiles = append(report.DamagedFiles, ledger.SetAside(ledgerPath)...)
	return report, nil
}
