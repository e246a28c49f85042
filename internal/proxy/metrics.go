package proxy

import (
	"cmp"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/consulhook/consulhook/consultoken"
)

// metrics are made from the hook's events. Every series exists from the start, so that alerts see its first rise.
type metrics struct {
	handler http.Handler

	logins, fallbacks     *prometheus.CounterVec
	loginSeconds          *prometheus.HistogramVec
	replacements, hangUps prometheus.Counter
	swapped, refused      prometheus.Counter
}

func newMetrics(p *Proxy) *metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	registry.MustRegister(p.options.Collectors...)
	register := promauto.With(prometheus.WrapRegistererWithPrefix("consulhook_proxy_", registry))
	mux := http.NewServeMux()
	m := &metrics{
		handler: mux,
		logins: register.NewCounterVec(prometheus.CounterOpts{
			Name: "logins_total", Help: "Tries to log in to Consul.",
		}, []string{"result"}),
		loginSeconds: register.NewHistogramVec(prometheus.HistogramOpts{
			Name: "login_duration_seconds", Help: "How long a try to log in took.", Buckets: prometheus.ExponentialBuckets(0.005, 3, 9),
		}, []string{"result"}),
		fallbacks: register.NewCounterVec(prometheus.CounterOpts{
			Name: "fallbacks_total", Help: "Logins and registrations that went to Consul as Nomad sent them.",
		}, []string{"reason"}),
		replacements: register.NewCounter(prometheus.CounterOpts{
			Name: "replacements_total", Help: "Tokens that took the place of one that was deleted or was about to expire.",
		}),
		hangUps: register.NewCounter(prometheus.CounterOpts{
			Name: "hangups_total", Help: "Logins that Nomad stopped waiting for.",
		}),
	}
	secrets := register.NewCounterVec(prometheus.CounterOpts{
		Name: "secrets_total", Help: "Requests whose secret was swapped for its replacement, or is dead for good.",
	}, []string{"result"})
	m.swapped, m.refused = secrets.WithLabelValues("swapped"), secrets.WithLabelValues("refused")
	register.NewGauge(prometheus.GaugeOpts{
		Name: "build_info", Help: "The proxy's version.", ConstLabels: prometheus.Labels{"version": p.options.Version},
	}).Set(1)
	gauge := func(name, help string, value func() float64) {
		register.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, value)
	}
	gauge("problems", "How many problems /health lists.", func() float64 { return float64(len(p.Problems())) })
	gauge("tokens_held", "Tokens of allocations that have not ended.", func() float64 { return totalsOf(p.tokens.Statuses()).held })
	gauge("logouts_owed", "Tokens that are still to be logged out.", func() float64 { return totalsOf(p.tokens.Statuses()).pending })
	gauge("oldest_owed_logout_age_seconds", "How long the oldest logout has been pending, or 0.", func() float64 { return totalsOf(p.tokens.Statuses()).oldest })
	for _, result := range []string{"ok", "failed"} {
		m.logins.WithLabelValues(result)
		m.loginSeconds.WithLabelValues(result)
	}
	for _, reason := range reasons {
		m.fallbacks.WithLabelValues(string(reason))
	}
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /health", func(w http.ResponseWriter, _ *http.Request) {
		if problems := p.Problems(); len(problems) > 0 {
			http.Error(w, strings.Join(problems, "\n"), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	return m
}

type totals struct{ held, pending, oldest float64 }

func totalsOf(statuses []consultoken.Status) (t totals) {
	for _, status := range statuses {
		for _, token := range status.Tokens {
			if token.Live {
				t.held++
			} else if token.State == consultoken.StateLogoutPending {
				t.pending++
				t.oldest = max(t.oldest, time.Since(cmp.Or(status.CleanUpSince, time.Now())).Seconds())
			}
		}
	}
	return t
}

func (m *metrics) record(event consultoken.Event) {
	switch {
	case event.Kind == consultoken.EventLogin:
		result := "ok"
		if event.Err != nil {
			result = "failed"
		}
		m.logins.WithLabelValues(result).Inc()
		m.loginSeconds.WithLabelValues(result).Observe(event.Duration.Seconds())
	case event.Kind == consultoken.EventReplacement:
		m.replacements.Inc()
	case event.Kind == consultoken.EventRegistration && event.Err != nil:
		m.fellBack(registrationRefused)
	}
}

func (m *metrics) fellBack(why reason) { m.fallbacks.WithLabelValues(string(why)).Inc() }
