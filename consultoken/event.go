package consultoken

import (
	"time"

	"github.com/hashicorp/go-hclog"
)

// EventKind says what an [Event] is about. Its values are stable.
type EventKind string

// The kinds of event.
const (
	// EventLogin: a new token is in the ledger, and Consul has confirmed it.
	EventLogin EventKind = "login"
	// EventReplacement follows the login of a token that takes another's place.
	EventReplacement EventKind = "replacement"
	// EventLoss: Consul no longer has a token that is wanted.
	EventLoss EventKind = "loss"
	// EventCheck comes only as a failure: Consul did not say whether it has a token.
	EventCheck EventKind = "check"
	// EventPublish: the publish function was handed the allocation's tokens.
	EventPublish EventKind = "publish"
	// EventLogout: a token is gone, and has left the ledger.
	EventLogout EventKind = "logout"
	// EventRemoval: an instance was removed from the agent or from the catalog.
	EventRemoval EventKind = "removal"
	// EventRegistration: a service's registration passed through the transport.
	// It has an AccessorID if it was sent with one of the allocation's tokens.
	// As a failure, Consul refused that token, and it was sent as it came.
	EventRegistration EventKind = "registration"
	// EventDeregistration: a service's deregistration passed through the transport.
	EventDeregistration EventKind = "deregistration"
	// EventRepeat: a registration was sent again, with a new token.
	EventRepeat EventKind = "repeat"
	// EventRecord comes only as a failure: the ledger could not be written.
	EventRecord EventKind = "record"
)

// Event is something that happened to an allocation's tokens. It holds no secret.
type Event struct {
	Kind    EventKind
	AllocID string
	// Key, AccessorID and Instance are set where the event is about one token or instance.
	Key        Key
	AccessorID string
	Instance   string
	// Duration is how long a login took.
	Duration time.Duration
	// Err is set if the step that Kind names failed. [Classify] gives its cause.
	Err error
	// Repeated says that the allocation has had a failure with the same cause
	// lately. Such a failure is logged at debug level only.
	Repeated bool
}

// repeatWarningsAfter keeps a fault that lasts from filling the log.
const repeatWarningsAfter = 15 * time.Minute

var messages = map[EventKind]struct {
	level        hclog.Level
	done, failed string
}{
	EventLogin:          {hclog.Debug, "logged in", "a login failed"},
	EventReplacement:    {hclog.Debug, "replaced a token", ""},
	EventLoss:           {hclog.Warn, "Consul no longer has a token; replacing it", ""},
	EventCheck:          {hclog.Debug, "", "could not check that a token still exists; keeping it"},
	EventPublish:        {hclog.Debug, "published the tokens", "could not publish the tokens; the old ones stay valid"},
	EventLogout:         {hclog.Debug, "logged out", "a logout failed, and will be tried again"},
	EventRemoval:        {hclog.Debug, "removed a service instance", "could not remove a service instance"},
	EventRegistration:   {hclog.Debug, "passed a registration on", "Consul refused a service's own token; sent its registration as Nomad did"},
	EventDeregistration: {hclog.Debug, "passed a deregistration on", ""},
	EventRepeat:         {hclog.Debug, "registered a service again, with its new token", "could not register a service with its new token, and will try again"},
	EventRecord:         {hclog.Debug, "", "could not write the ledger; no new token is handed out, and clean-up goes on"},
}

// report emits an event about one token.
func (o *owner) report(kind EventKind, e *entry, err error) {
	event := Event{Kind: kind, Key: e.Spec.Key, AccessorID: e.AccessorID, Instance: e.Spec.Instance, Err: err}
	if kind == EventLogin {
		event.Duration = time.Since(e.since)
	}
	o.emit(event)
}

func (o *owner) emit(event Event) {
	if event.AllocID = o.allocID; event.Err != nil {
		cause := Classify(event.Err)
		if event.Repeated = time.Since(o.reported[cause]) < repeatWarningsAfter; !event.Repeated {
			o.reported[cause] = time.Now()
		}
	}
	o.manager.emit(event)
}

func (m *Manager) emit(event Event) {
	message, log := messages[event.Kind], m.log.With("alloc_id", event.AllocID)
	if event.Key != (Key{}) {
		log = log.With("workload", event.Key)
	}
	if event.AccessorID != "" {
		log = log.With("accessor_id", event.AccessorID)
	}
	if event.Instance != "" {
		log = log.With("instance", event.Instance)
	}
	switch {
	case event.Err == nil:
		log.Log(message.level, message.done)
	case event.Repeated:
		log.Debug(message.failed, "error", event.Err)
	default:
		log.Warn(message.failed, "error", event.Err)
	}
	if m.onEvent != nil {
		m.onEvent(event)
	}
}
