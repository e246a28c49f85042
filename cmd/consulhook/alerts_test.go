package main

import (
	"io"
	"net/http"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/shoenig/test"
	"github.com/shoenig/test/must"

	"github.com/consulhook/consulhook/testutil"
)

// promtool checks the rules' logic on made-up series. This checks that the real series have the same names.
func TestTheAlertsNameSeriesThatAreServed(t *testing.T) {
	t.Parallel()
	noConsul := "unix://" + filepath.Join(t.TempDir(), "no-consul")
	proxy := startLoneProxy(t, "", noConsul, "CONSUL_CACERT="+testutil.NewAuthority(t, t.TempDir(), "ca").File)
	reaper := start(t, proxy.env, "reap", "--watch", "1h", "--metrics-addr", "127.0.0.1:0")
	reaper.awaitOutput(t, "serving /metrics")
	served := slices.Concat(servedSeries(t, "http://"+proxy.metrics), servedSeries(t, reapMetricsURL(reaper)))
	copier := bootstrapFlags{metricsFile: filepath.Join(t.TempDir(), "keys.prom")}
	must.NoError(t, copier.writeMetrics(0))
	served = append(served, strings.Fields(bootstrapRead(t, copier.metricsFile))...)

	selector := regexp.MustCompile(`(consulhook_\w+)(\{.*?\})?`)
	matcher := regexp.MustCompile(`(\w+)\s*(?:=|!=|=~|!~)\s*"(.*?)"`)
	for _, file := range []string{"alerts.yml", "alerts_test.yml"} {
		selectors := selector.FindAllStringSubmatch(bootstrapRead(t, "../../examples/prometheus", file), -1)
		must.SliceNotEmpty(t, selectors)
		for _, found := range selectors {
			labels := served.labelsOf(found[1])
			test.SliceNotEmpty(t, labels, test.Sprintf("%s names %s, which is not served", file, found[1]))
			for _, match := range matcher.FindAllStringSubmatch(found[2], -1) {
				// Prometheus adds the label instance, a bucket's bound is a float that prints in several ways, and versions vary.
				if name := match[1]; name != "instance" && name != "le" && name != "version" {
					for value := range strings.SplitSeq(match[2], "|") {
						test.SliceContains(t, labels, name+`="`+value+`"`, test.Sprintf("%s: %s", file, found[0]))
					}
				}
			}
		}
	}
}

// seriesList holds the series of a /metrics page, such as `logins_total{result="ok"}`.
type seriesList []string

func servedSeries(t *testing.T, url string) seriesList {
	t.Helper()
	response, err := http.Get(url + "/metrics")
	must.NoError(t, err)
	defer response.Body.Close()
	page, err := io.ReadAll(response.Body)
	must.NoError(t, err)
	return regexp.MustCompile(`(?m)^consulhook_\S+`).FindAllString(string(page), -1)
}

// labelsOf returns each name="value" that a metric has. A series without labels gives "".
func (list seriesList) labelsOf(metric string) (labels []string) {
	for _, series := range list {
		if name, rest, _ := strings.Cut(series, "{"); name == metric {
			labels = append(labels, strings.Split(strings.TrimSuffix(rest, "}"), ",")...)
		}
	}
	return labels
}

func TestEveryAlertSaysWhatToDoAndIsTested(t *testing.T) {
	t.Parallel()
	cases := bootstrapRead(t, "../../examples/prometheus/alerts_test.yml")
	alerts := strings.Split(bootstrapRead(t, "../../examples/prometheus/alerts.yml"), "- alert: ")[1:]
	must.SliceNotEmpty(t, alerts)
	for _, alert := range alerts {
		name, _, _ := strings.Cut(alert, "\n")
		test.StrContains(t, alert, "summary: ")
		test.StrContains(t, alert, "action: ")
		test.True(t, strings.Contains(cases, `alertname="`+name+`"`), test.Sprintf("no case makes %s fire", name))
	}
}
