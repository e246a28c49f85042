package exec

import (
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/consulhook/consulhook/consultoken"
)

const (
	// slowLogin is how long a login may take before we log why the command has
	// not started.
	slowLogin = 3 * time.Second
	// gonePoll is how often a restart looks for the last of the old processes.
	gonePoll      = 10 * time.Millisecond
	signalBacklog = 64
)

// handover is a new token on its way to the command. The one before it stays
// valid until taken is closed.
type handover struct {
	token consultoken.Token
	taken chan struct{}
}

// supervisor owns the command's process. One goroutine, in run, decides everything.
type supervisor struct {
	options  Options
	log      hclog.Logger
	delivery *delivery
	terminal terminal

	signals   chan os.Signal
	handovers chan handover
	ended     chan struct{}
}

func newSupervisor(options Options, delivery *delivery) *supervisor {
	return &supervisor{
		options:   options,
		log:       options.Logger,
		delivery:  delivery,
		terminal:  findTerminal(),
		signals:   make(chan os.Signal, signalBacklog),
		handovers: make(chan handover),
		ended:     make(chan struct{}),
	}
}

// catchSignals takes this process's signals over for good.
func (s *supervisor) catchSignals() {
	// A signal is dropped when its channel is full, so each of these has its own.
	stops := []os.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT}
	for _, stop := range stops {
		caught := make(chan os.Signal, signalBacklog)
		signal.Notify(caught, stop)
		go func() {
			for range caught {
				s.signals <- stop
			}
		}()
	}
	for _, other := range s.terminal.signalsToCatch() {
		if !slices.Contains(stops, other) {
			signal.Notify(s.signals, other)
		}
	}
}

// publish returns nil once the command has no more use for the token before this one.
func (s *supervisor) publish(tokens []consultoken.Token) error {
	next := handover{tokens[0], make(chan struct{})}
	if err := s.delivery.store(next.token.Secret); err != nil {
		return err
	}
	select {
	case s.handovers <- next:
	case <-s.ended:
	}
	select {
	case <-next.taken:
	case <-s.ended:
	}
	return nil
}

// run waits for the first token, and then runs the command until it ends for good.
func (s *supervisor) run(refused <-chan error, consulAddress string) (int, error) {
	defer close(s.ended)
	slow := time.After(slowLogin)
	for {
		select {
		case first := <-s.handovers:
			return s.supervise(first)
		case err := <-refused:
			return 0, err
		case <-slow:
			s.log.Warn("still logging in to Consul; the command starts once there is a token", "address", consulAddress)
		case caught := <-s.signals:
			if asksToStop(caught) || caught == syscall.SIGQUIT || caught == syscall.SIGHUP {
				s.log.Info("stopping before the command has started", "signal", caught)
				return signalExitBase + int(caught.(syscall.Signal)), nil
			}
		}
	}
}

func (s *supervisor) supervise(next handover) (int, error) {
	for {
		command, err := startChild(s.options.Command, s.delivery.environ(next.token.Secret), s.terminal)
		if err != nil {
			return 0, err
		}
		close(next.taken)
		var restart bool
		if next, restart = s.watch(command, next.token); !restart || !s.stopForRestart(command) {
			return command.exitCode(), nil
		}
	}
}

// watch returns when the command has ended, or has to be restarted for a new token.
func (s *supervisor) watch(command *child, current consultoken.Token) (next handover, restart bool) {
	stopping := false
	for {
		select {
		case <-command.exited:
			if stopping {
				command.signalAll(syscall.SIGTERM)
			}
			return handover{}, false
		case caught := <-s.signals:
			stopping = s.forward(command, caught) && asksToStop(caught) || stopping
		case next = <-s.handovers:
			// A command that is on its way out keeps the old token to the end.
			if s.options.OnRotate.restarts() && (stopping || command.hasExited()) {
				s.log.Info("not restarting the command for a new token, since it is stopping")
				continue
			}
			s.log.Info("replaced the Consul token", "accessor_id", next.token.AccessorID, "on_rotate", s.options.OnRotate)
			if s.options.OnRotate.restarts() {
				return next, true
			}
			if s.options.OnRotate.signal != 0 {
				command.signal(s.options.OnRotate.signal)
			}
			taken := next.taken
			time.AfterFunc(s.overlap(current), func() { close(taken) })
			current = next.token
		}
	}
}

// overlap is how long to leave a replaced token valid. A token without a TTL is
// replaced only after it was deleted, so it gets no overlap.
func (s *supervisor) overlap(old consultoken.Token) time.Duration {
	remaining := time.Until(old.Expires)
	if s.options.TokenFile == "" {
		// It is the only token that the command will ever have.
		return remaining
	}
	return min(s.options.Overlap, remaining)
}

// stopForRestart ends the command and what it has started. It returns false if
// we were asked to stop meanwhile.
func (s *supervisor) stopForRestart(command *child) bool {
	command.signalAll(syscall.SIGTERM)
	deadline, poll := time.After(s.options.KillTimeout), time.Tick(gonePoll)
	restart, killed := true, false
	for {
		select {
		case caught := <-s.signals:
			s.forward(command, caught)
			restart = restart && !asksToStop(caught) && caught != syscall.SIGQUIT
		case <-deadline:
			s.log.Warn("the command did not exit after SIGTERM; killing it", "kill_timeout", s.options.KillTimeout)
			command.signalAll(syscall.SIGKILL)
			// Allow a moment, and no more: a zombie that nobody collects never leaves the group.
			killed, poll = true, time.Tick(10*gonePoll)
		case <-poll:
			if command.hasExited() && (killed || !command.hasSurvivors()) && len(s.signals) == 0 {
				return restart
			}
		}
	}
}

// forward reports whether this process was responsible for passing the signal on.
func (s *supervisor) forward(command *child, caught os.Signal) bool {
	// SIGPIPE is about our own log or connection.
	if caught == syscall.SIGPIPE || s.terminal.delivered(caught) {
		return false
	}
	command.signal(caught)
	return true
}

// asksToStop knows the signals that Nomad's drivers stop a task with.
func asksToStop(caught os.Signal) bool { return caught == syscall.SIGINT || caught == syscall.SIGTERM }
