package reload

import "github.com/prometheus/client_golang/prometheus"

// Collector returns the gauges certificate_expiry_timestamp_seconds and
// reload_failing, with a prefix such as "consulhook_proxy_".
func (w *Watcher) Collector(prefix string) prometheus.Collector {
	labels := []string{"use", "file"}
	expiry := prometheus.NewDesc(prefix+"certificate_expiry_timestamp_seconds", "When a certificate in use expires. For a file of CAs, when the last one does.", labels, nil)
	failing := prometheus.NewDesc(prefix+"reload_failing", "1 while a file cannot be loaded, and its last good content stays in use.", labels, nil)
	return prometheus.CollectorFunc(func(metrics chan<- prometheus.Metric) {
		w.mu.Lock()
		defer w.mu.Unlock()
		for _, s := range w.sources {
			if !s.expires.IsZero() {
				metrics <- prometheus.MustNewConstMetric(expiry, prometheus.GaugeValue, float64(s.expires.Unix()), s.use, s.path)
			}
			failed := 0.0
			if s.failure != nil {
				failed = 1
			}
			metrics <- prometheus.MustNewConstMetric(failing, prometheus.GaugeValue, failed, s.use, s.path)
		}
	})
}
