// Package reload keeps certificates, keys, CAs and token files current in a
// program that runs for months. Each file must be sound when it is first read.
// After that, a bad or half-written file keeps the old value and is reported.
package reload

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"
)

// pollEvery is how often the files are read. Polling also sees a symlink that
// was swapped and a file that was mounted over, which change events do not.
const pollEvery = 2 * time.Second

// Watcher holds the files of one program. Its zero value is ready, and reads
// each file only once until [Watcher.Start] is called.
type Watcher struct {
	mu      sync.Mutex
	sources []*source
}

// source is one value, and the files that it comes from.
type source struct {
	// use says what the files are for, such as "consul-ca". It is a metric label.
	use, path string
	read      func() ([]string, error)
	// adopt parses the files' texts, and publishes the value if they are sound.
	adopt func(texts []string) (expires time.Time, err error)

	texts []string
	// expires is zero for a value that has no end.
	expires time.Time
	failure error
}

// refresh reports whether there is a new value.
func (s *source) refresh() (changed bool, err error) {
	texts, err := s.read()
	if err != nil || s.texts != nil && slices.Equal(texts, s.texts) {
		return false, err
	}
	expires, err := s.adopt(texts)
	if err != nil {
		return false, fmt.Errorf("%s: %w", s.path, err)
	}
	s.texts, s.expires = texts, expires
	return true, nil
}

// watch returns a pointer that always holds the last sound value. parse gets the value before, or nil at first.
func watch[T any](w *Watcher, use, path string, read func() ([]string, error), parse func(texts []string, old *T) (*T, time.Time, error)) (*atomic.Pointer[T], error) {
	current := new(atomic.Pointer[T])
	s := &source{use: use, path: path, read: read, adopt: func(texts []string) (time.Time, error) {
		value, expires, err := parse(texts, current.Load())
		if err == nil {
			current.Store(value)
		}
		return expires, err
	}}
	if _, err := s.refresh(); err != nil {
		return nil, err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.sources = append(w.sources, s)
	return current, nil
}

// Start reads the files again on SIGHUP and every two seconds, until stop is called.
// The program must not also treat SIGHUP as a request to stop.
func (w *Watcher) Start(log hclog.Logger) (stop func()) {
	hangUp := make(chan os.Signal, 1)
	signal.Notify(hangUp, syscall.SIGHUP)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		poll := time.NewTicker(pollEvery)
		defer poll.Stop()
		for {
			select {
			case <-ctx.Done():
				return
			case <-poll.C:
				w.reload(log, false)
			case <-hangUp:
				w.reload(log, true)
				log.Info("read the certificates and token files again, on SIGHUP")
			}
		}
	})
	// SIGHUP stays caught, so that a late one cannot cut the program's shutdown short.
	return func() {
		cancel()
		running.Wait()
	}
}

// reload logs a lasting failure once, and again whenever the operator asks for a reload.
func (w *Watcher) reload(log hclog.Logger, asked bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, s := range w.sources {
		changed, err := s.refresh()
		switch {
		case changed:
			log.Info("loaded a changed file", "use", s.use, "file", s.path)
		case err != nil && (asked || s.failure == nil || s.failure.Error() != err.Error()):
			log.Warn("a file cannot be loaded, so its last good content stays in use", "use", s.use, "error", err)
		}
		s.failure = err
	}
}

// Expired names each certificate in use that has expired, in one sentence each.
func (w *Watcher) Expired() (problems []string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, s := range w.sources {
		if s.expires.IsZero() || time.Now().Before(s.expires) {
			continue
		}
		problem := fmt.Sprintf("the certificate in %s (%s) expired at %s; renew it", s.path, s.use, s.expires.UTC().Format(time.RFC3339))
		if s.failure != nil {
			problem = fmt.Sprintf("the certificate in use (%s) expired at %s, and its file cannot be loaded: %v", s.use, s.expires.UTC().Format(time.RFC3339), s.failure)
		}
		problems = append(problems, problem)
	}
	return problems
}
