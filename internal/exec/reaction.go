package exec

import (
	"errors"
	"strings"
	"syscall"
)

// Reaction says what happens to the command when its token has been replaced.
// It is a flag value.
type Reaction struct {
	text   string
	signal syscall.Signal
}

// The reactions that need no signal.
var (
	Restart = Reaction{text: "restart"}
	None    = Reaction{text: "none"}
)

func (r Reaction) restarts() bool { return r == Restart }

func (r Reaction) String() string { return r.text }

// Type names the kind of value in a flag's help.
func (Reaction) Type() string { return "action" }

// Set reads restart, none, or signal:NAME, where NAME is like HUP or SIGHUP.
func (r *Reaction) Set(text string) error {
	name, isSignal := strings.CutPrefix(text, "signal:")
	switch {
	case text == Restart.text || text == None.text:
		*r = Reaction{text: text}
		return nil
	case !isSignal:
		return errors.New("use restart, signal:NAME or none")
	}
	signal, err := signalNamed("SIG" + strings.TrimPrefix(strings.ToUpper(name), "SIG"))
	if err == nil {
		*r = Reaction{text, signal}
	}
	return err
}
