package proxy

import (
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
}

func newMetrics(options Options, totals func() consultoken.Totals) *metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	registry.MustRegister(options.Collectors...)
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
	register.NewGaugeFunc(prometheus.GaugeOpts{Name: "tokens_held", Help: "Tokens of allocations that have not ended."},
		func() float64 { return float64(totals().Held) })
	register.NewGaugeFunc(prometheus.GaugeOpts{Name: "logouts_owed", Help: "Tokens that are still to be logged out."},
		func() float64 { return float64(totals().Owed) })
	register.NewGaugeFunc(prometheus.GaugeOpts{Name: "oldest_owed_logout_age_seconds", Help: "How long the oldest logout has been owed, or 0."},
		func() float64 {
			if now := totals(); now.Owed > 0 {
				return time.Since(now.OwedSince).Seconds()
			}
			return 0
		})
	for _, result := range []string{"ok", "failed"} {
		m.logins.WithLabelValues(result)
		m.loginSeconds.WithLabelValues(result)
	}
	for _, reason := range reasons {
		m.fallbacks.WithLabelValues(string(reason))
	}
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /health", func(w http.ResponseWriter, _ *http.Request) {
		if problems := options.Problems(); len(problems) > 0 {
			http.Error(w, strings.Join(problems, "\n"), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	return m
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
