package reap

import (
	"fmt"
	"net/http"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/consulhook/consulhook/internal/reload"
)

// Metrics serves /metrics for Prometheus; /health, which answers 503 if the
// latest pass failed; and /ready, which answers 503 until a pass has succeeded.
type Metrics struct {
	http.Handler

	passes, removed      *prometheus.CounterVec
	items                *prometheus.GaugeVec
	surplus, lastSuccess prometheus.Gauge
	failing, ready       atomic.Bool
}

// NewMetrics returns metrics in which every series already exists, and those of files.
func NewMetrics(files *reload.Watcher) *Metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(files.Collector("consulhook_reap_"), collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	register := promauto.With(registry)
	mux := http.NewServeMux()
	m := &Metrics{
		Handler: mux,
		passes: register.NewCounterVec(prometheus.CounterOpts{
			Name: "consulhook_reap_passes_total", Help: "Passes that have ended.",
		}, []string{"result"}),
		removed: register.NewCounterVec(prometheus.CounterOpts{
			Name: "consulhook_reap_removed_total", Help: "Removals that were confirmed.",
		}, []string{"kind"}),
		items: register.NewGaugeVec(prometheus.GaugeOpts{
			Name: "consulhook_reap_items", Help: "Tokens and instances in the latest pass that could judge them.",
		}, []string{"kind", "outcome"}),
		surplus: register.NewGauge(prometheus.GaugeOpts{
			Name: "consulhook_reap_surplus_tokens", Help: "Suspected tokens from unmodified Nomad, beyond what the live allocations can be using.",
		}),
		lastSuccess: register.NewGauge(prometheus.GaugeOpts{
			Name: "consulhook_reap_last_success_timestamp_seconds", Help: "When a pass last ended without an error, or 0.",
		}),
	}
	m.passes.WithLabelValues("ok")
	m.passes.WithLabelValues("failed")
	m.count(nil)
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /health", func(w http.ResponseWriter, _ *http.Request) {
		// Anyone can call this endpoint, so the reason stays in the log.
		if m.failing.Load() {
			http.Error(w, "the latest pass failed; see the log", http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	mux.HandleFunc("GET /ready", func(w http.ResponseWriter, _ *http.Request) {
		if !m.ready.Load() {
			http.Error(w, "no pass has succeeded yet; see the log", http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	return m
}

// Record updates the metrics with the result of a pass.
func (m *Metrics) Record(report Report) {
	failed := report.Error != ""
	if !failed || len(report.Items) > 0 {
		m.count(report.Items)
		m.surplus.Set(float64(report.Surplus))
	}
	if m.failing.Store(failed); failed {
		m.passes.WithLabelValues("failed").Inc()
		return
	}
	m.passes.WithLabelValues("ok").Inc()
	m.lastSuccess.SetToCurrentTime()
	m.ready.Store(true)
}

func (m *Metrics) count(items []Item) {
	counts := map[Kind]map[Outcome]float64{KindInstance: {}, KindToken: {}}
	for _, item := range items {
		counts[item.Kind][item.Outcome]++
	}
	for kind, byOutcome := range counts {
		m.removed.WithLabelValues(string(kind)).Add(byOutcome[Removed])
		for _, outcome := range Outcomes() {
			m.items.WithLabelValues(string(kind), string(outcome)).Set(byOutcome[outcome])
		}
	}
}
