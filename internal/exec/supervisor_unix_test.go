//go:build unix

package exec

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/consultoken"
	"github.com/consulhook/consulhook/internal/redact"
	"github.com/consulhook/consulhook/testutil"
)

// probe records its start and each signal, with its token. It exits with the code in
// the file "exit", and on SIGTERM unless the file "stubborn" exists.
const probe = `cd "$0"
note() { echo "$1:$CONSUL_HTTP_TOKEN$(cat "$CONSUL_HTTP_TOKEN_FILE" 2>/dev/null)" >>events; }
trap 'note term; [ -e stubborn ] || exit 0' TERM
trap 'note int' INT
trap 'note hup' HUP
note start
until [ -s exit ]; do sleep 0.02; done
read code <exit; rm exit; exit $code`

// supervised is a supervisor with a real command, to which the test hands tokens and signals.
type supervised struct {
	*supervisor
	t       *testing.T
	dir     string
	logged  testutil.Buffer
	refused chan error
	code    int
	err     error
	done    chan struct{}
}

func supervise(t *testing.T, options Options) *supervised {
	t.Parallel()
	// If the tests run under nohup, the probe would otherwise inherit that it ignores SIGHUP.
	if signal.Ignored(syscall.SIGHUP) {
		signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP)
	}
	s := &supervised{t: t, dir: t.TempDir(), refused: make(chan error, 1), done: make(chan struct{})}
	options.Logger = hclog.New(&hclog.LoggerOptions{Output: &s.logged})
	if options.Command == nil {
		options.Command = []string{"sh", "-c", probe, s.dir}
	}
	delivery := &delivery{variables: []string{"CONSUL_HTTP_TOKEN"}, inherited: []string{"PATH=" + os.Getenv("PATH")}}
	if options.TokenFile != "" {
		delivery.file = filepath.Join(s.dir, options.TokenFile)
	}
	s.supervisor = newSupervisor(options, delivery)
	// The tests may run on a terminal, and a task does not.
	s.terminal = terminal{}
	go func() {
		defer close(s.done)
		s.code, s.err = s.run(s.refused, "consul")
	}()
	t.Cleanup(func() {
		s.signals <- syscall.SIGTERM
		s.signals <- syscall.SIGKILL
		<-s.done
	})
	return s
}

// hand returns a channel that is closed once the token before this one may be revoked.
func (s *supervised) hand(secret string, life time.Duration) <-chan struct{} {
	released := make(chan struct{})
	go func() {
		defer close(released)
		if err := s.publish([]consultoken.Token{{Secret: redact.NewSecret(secret), Expires: time.Now().Add(life)}}); err != nil {
			s.t.Error(err)
		}
	}()
	return released
}

func (s *supervised) started() *supervised {
	<-s.hand("one", time.Hour)
	s.expect("start:one")
	return s
}

func (s *supervised) expect(events string) {
	s.t.Helper()
	testutil.Eventually(s.t, func() error {
		recorded, _ := os.ReadFile(filepath.Join(s.dir, "events"))
		if got := strings.Join(strings.Fields(string(recorded)), " "); got != events {
			return fmt.Errorf("the command saw %q, not %q", got, events)
		}
		return nil
	})
}

func (s *supervised) write(name, text string) {
	s.t.Helper()
	must.NoError(s.t, os.WriteFile(filepath.Join(s.dir, name), []byte(text), 0o600))
}

func (s *supervised) mustEnd(code int) {
	s.t.Helper()
	<-s.done
	must.NoError(s.t, s.err)
	must.Eq(s.t, code, s.code)
}

func (s *supervised) mustHold(released <-chan struct{}) {
	s.t.Helper()
	select {
	case <-released:
		s.t.Fatal("the old token was given up while the command had it")
	default:
	}
}

var restarting = Options{OnRotate: Restart, KillTimeout: time.Hour}

func TestARestartKeepsTheOldTokenUntilTheOldCommandHasEnded(t *testing.T) {
	s := supervise(t, restarting).started()
	s.write("stubborn", "")
	released := s.hand("two", time.Hour)
	s.expect("start:one term:one")
	s.mustHold(released)
	s.write("exit", "9\n")
	<-released
	s.expect("start:one term:one start:two")
	s.write("exit", "3\n")
	s.mustEnd(3)
}

func TestARestartKillsACommandThatIgnoresIt(t *testing.T) {
	s := supervise(t, Options{OnRotate: Restart, KillTimeout: time.Millisecond}).started()
	s.write("stubborn", "")
	<-s.hand("two", time.Hour)
	s.write("exit", "7\n")
	s.mustEnd(7)
	must.StrContains(t, s.logged.String(), "did not exit after SIGTERM")
}

func TestAStopDuringARestartIsFinal(t *testing.T) {
	s := supervise(t, restarting).started()
	s.write("stubborn", "")
	released := s.hand("two", time.Hour)
	s.expect("start:one term:one")
	s.signals <- syscall.SIGINT
	s.expect("start:one term:one int:one")
	s.write("exit", "4\n")
	s.mustEnd(4)
	<-released
	s.expect("start:one term:one int:one")
}

func TestACommandThatIsStoppingIsNotRestarted(t *testing.T) {
	s := supervise(t, restarting).started()
	s.signals <- syscall.SIGINT
	s.expect("start:one int:one")
	released := s.hand("two", time.Hour)
	testutil.Eventually(t, func() error {
		if !strings.Contains(s.logged.String(), "not restarting") {
			return errors.New("the token has not arrived")
		}
		return nil
	})
	s.mustHold(released)
	s.write("exit", "5\n")
	s.mustEnd(5)
	<-released
	s.expect("start:one int:one")
}

// Select picks at random among what is ready, so both orders occur.
func TestACommandThatEndsAsATokenArrivesIsNotRestarted(t *testing.T) {
	t.Parallel()
	command, err := startChild([]string{"true"}, nil, terminal{})
	must.NoError(t, err)
	<-command.exited
	for range 50 {
		s := newSupervisor(Options{OnRotate: Restart, Logger: hclog.NewNullLogger()}, nil)
		s.handovers = make(chan handover, 1)
		s.handovers <- handover{}
		_, restart := s.watch(command, consultoken.Token{})
		must.False(t, restart)
	}
}

func TestASignalComesOnceTheFileHoldsTheNewToken(t *testing.T) {
	s := supervise(t, Options{TokenFile: "token", OnRotate: Reaction{"signal:HUP", syscall.SIGHUP}, Overlap: time.Hour}).started()
	released := s.hand("two", time.Hour)
	s.expect("start:one hup:two")
	s.mustHold(released)
	s.write("exit", "0\n")
	s.mustEnd(0)
	<-released
}

func TestTheOverlapEndsWithTheOldToken(t *testing.T) {
	s := supervise(t, Options{TokenFile: "token", OnRotate: None, Overlap: time.Hour})
	<-s.hand("one", time.Millisecond)
	s.expect("start:one")
	<-s.hand("two", time.Hour)
	s.signals <- syscall.SIGHUP
	s.expect("start:one hup:two")
}

func TestASignalThatEndsTheCommandGivesItsExitCode(t *testing.T) {
	s := supervise(t, restarting).started()
	s.signals <- syscall.SIGPIPE // This one is about the wrapper's own output.
	s.signals <- syscall.SIGKILL
	s.mustEnd(128 + 9)
}

func TestNothingStartsWithoutAToken(t *testing.T) {
	t.Parallel()
	t.Run("the login is refused", func(t *testing.T) {
		s, refusal := supervise(t, restarting), errors.New("refused")
		s.refused <- refusal
		<-s.done
		must.ErrorIs(t, s.err, refusal)
		s.expect("")
	})
	t.Run("a stop comes first", func(t *testing.T) {
		s := supervise(t, restarting)
		s.signals <- syscall.SIGUSR1
		s.signals <- syscall.SIGTERM
		s.mustEnd(128 + 15)
		<-s.hand("late", time.Hour)
		s.expect("")
	})
}

func TestACommandThatCannotStart(t *testing.T) {
	s := supervise(t, Options{Command: []string{"./absent"}})
	<-s.hand("one", time.Hour)
	<-s.done
	unstarted, ok := errors.AsType[*StartError](s.err)
	must.True(t, ok)
	must.Eq(t, exitNotFound, unstarted.ExitCode())
}
