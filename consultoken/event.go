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
	// EventAdoption: a token that Nomad already had was taken over.
	EventAdoption EventKind = "adoption"
	// EventLoss: Consul no longer has a token that is held.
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
	Kind EventKind
	// Namespace and JobID are the allocation's in Nomad, where known.
	AllocID, Namespace, JobID string
	// Key, AccessorID and Instance are set where the event is about one token or instance.
	Key        Key
	AccessorID string
	Instance   string
	// PreviousAccessorID names the token that a new one replaces.
	PreviousAccessorID string
	// Duration is how long a login took.
	Duration time.Duration
	// Err is set if the step that Kind names failed. [Classify] gives its cause.
	Err error
	// Repeated says that the allocation has had a failure with the same cause
	// lately. Such a failure is logged at debug level only.
	Repeated bool

	// expired and gone describe the token, for the log.
	expired, gone bool
}

// repeatWarningsAfter keeps a fault that lasts from filling the log.
const repeatWarningsAfter = 15 * time.Minute

var failures = map[EventKind]string{
	EventLogin:        "a login failed",
	EventCheck:        "could not check that a token still exists; keeping it",
	EventPublish:      "could not publish the tokens; the old ones stay valid",
	EventLogout:       "a logout failed, and will be tried again",
	EventRemoval:      "could not remove a service instance",
	EventRegistration: "Consul refused a service's own token; sent its registration as Nomad did",
	EventRepeat:       "could not register a service with its new token, and will try again",
	EventRecord:       "could not write the ledger, and will try again; until then no new token is handed out",
}

// line returns the event's line in the log, if it has one. Those at info level and above are the audit trail.
func (e Event) line() (hclog.Level, string) {
	switch {
	case e.Err != nil && e.Repeated:
		return hclog.Debug, failures[e.Kind]
	case e.Err != nil:
		return hclog.Warn, failures[e.Kind]
	case e.Kind == EventLogin && e.PreviousAccessorID == "":
		return hclog.Info, "logged in"
	case e.Kind == EventReplacement:
		return hclog.Info, "replaced a token"
	case e.Kind == EventAdoption:
		return hclog.Info, "adopted a token"
	case e.Kind == EventLoss && e.expired:
		return hclog.Warn, "a token expired before it was replaced"
	case e.Kind == EventLoss:
		return hclog.Warn, "a token was deleted"
	case e.Kind == EventLogout && !e.gone && !e.expired:
		return hclog.Info, "logged out"
	case e.Kind == EventRemoval:
		return hclog.Debug, "removed a service instance"
	case e.Kind == EventRepeat:
		return hclog.Debug, "registered a service again, with its new token"
	}
	return hclog.Off, ""
}

func (e *entry) event(kind EventKind) Event {
	event := Event{
		Kind: kind, Namespace: e.Spec.Stamp.Namespace, JobID: e.Spec.Stamp.JobID,
		Key: e.Spec.Key, AccessorID: e.AccessorID, Instance: e.Spec.ID, expired: e.isExpiring(), gone: e.Gone,
	}
	if kind == EventLogin {
		event.Duration = time.Since(e.loginBegan)
	}
	return event
}

// report emits an event about one token.
func (a *allocation) report(kind EventKind, e *entry, err error) {
	event := e.event(kind)
	event.Err = err
	a.emit(event)
}

func (a *allocation) reportRemovals(instances []string) {
	for _, instance := range instances {
		a.emit(Event{Kind: EventRemoval, Instance: instance})
	}
}

// emit queues an event. The allocation's goroutine delivers it, with no lock held.
func (a *allocation) emit(event Event) {
	event.AllocID = a.id
	if event.JobID == "" {
		event.Namespace, event.JobID = a.job()
	}
	if event.Err != nil {
		cause := Classify(event.Err)
		event.Repeated = time.Since(a.warnedAt[cause]) < repeatWarningsAfter
		if !event.Repeated {
			a.warnedAt[cause] = time.Now()
		}
	}
	a.events = append(a.events, event)
}

func (m *Manager) deliver(event Event) {
	if level, message := event.line(); level != hclog.Off {
		log, subject := m.config.Logger, [2]string{"instance", event.Instance}
		if event.Key != (Key{}) {
			subject = [2]string{"workload", event.Key.String()}
		}
		for _, field := range [][2]string{
			{"namespace", event.Namespace}, {"job", event.JobID}, {"alloc_id", event.AllocID}, subject,
			{"accessor_id", event.AccessorID}, {"previous_accessor_id", event.PreviousAccessorID},
		} {
			if field[1] != "" {
				log = log.With(field[0], field[1])
			}
		}
		if event.Err != nil {
			log = log.With("error", event.Err)
		}
		log.Log(level, message)
	}
	if m.config.OnEvent != nil {
		m.config.OnEvent(event)
	}
}
