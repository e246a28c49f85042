package consultoken

import (
	"strings"
	"time"

	"github.com/hashicorp/consul/api"

	"github.com/consulhook/consulhook/internal/consulhttp"
)

const (
	// watchEvery leaves time to replace a token and still have the catalog right within 10 s.
	watchEvery = 3 * time.Second
	// watchFailingEvery is less than a check's shortest interval. If a failing service passed
	// once unseen, and lost its token just then, the catalog would go on calling it passing.
	watchFailingEvery = 750 * time.Millisecond
)

// watchHealth checks a service's token whenever its health changes at the agent, since
// that is when a deleted token starts to matter. The agent answers from its own
// memory, so a node on which nothing changes costs Consul's servers nothing.
func (m *Manager) watchHealth(cluster string, client *consulhttp.Client) {
	for pause := watchEvery; ; {
		select {
		case <-time.After(pause):
		case <-m.ctx.Done():
			return
		}
		pause = watchEvery
		allocIDs := map[consulhttp.Tenancy][]string{}
		m.read(func(s *state) {
			for _, r := range s.registrations {
				ids := allocIDs[r.Tenancy]
				if r.Tenancy.Cluster == cluster && r.AccessorID != "" && (len(ids) == 0 || ids[len(ids)-1] != s.id) {
					allocIDs[r.Tenancy] = append(ids, s.id)
				}
			}
		})
		for tenancy, ids := range allocIDs {
			health, err := m.config.Services.Health(m.ctx, client, tenancy)
			if err != nil {
				m.config.Logger.Debug("could not list the agent's checks", "cluster", cluster, "error", err)
				continue
			}
			for _, id := range ids {
				if m.noteHealth(id, tenancy, health) {
					pause = watchFailingEvery
				}
			}
		}
	}
}

func (m *Manager) noteHealth(allocID string, tenancy consulhttp.Tenancy, health map[string]string) (failing bool) {
	a := m.lock(allocID)
	if a == nil {
		return false
	}
	defer a.mu.Unlock()
	for _, r := range a.registrations {
		if r.Tenancy != tenancy {
			continue
		}
		failing = failing || strings.Contains(health[r.Instance], api.HealthCritical)
		if r.health == health[r.Instance] {
			continue
		}
		r.health = health[r.Instance]
		if e := a.newest(func(e *entry) bool { return e.AccessorID == r.AccessorID }); e != nil {
			a.checkSoon(e)
		}
	}
	return failing
}
