package consultoken

import (
	"time"

	"github.com/consulhook/consulhook/internal/consulhttp"
)

// watchEvery leaves time to replace a token and still have the catalog right within 10 s.
const watchEvery = 3 * time.Second

// watchHealth checks a service's token whenever its health changes at the agent, since
// that is when a deleted token starts to matter. The agent answers from its own
// memory, so a node on which nothing changes costs Consul's servers nothing.
func (m *Manager) watchHealth(cluster string, client *consulhttp.Client) {
	for {
		select {
		case <-time.After(watchEvery):
		case <-m.ctx.Done():
			return
		}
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
				m.noteHealth(id, tenancy, health)
			}
		}
	}
}

func (m *Manager) noteHealth(allocID string, tenancy consulhttp.Tenancy, health map[string]string) {
	a := m.lock(allocID)
	if a == nil {
		return
	}
	defer a.mu.Unlock()
	for _, r := range a.registrations {
		if r.Tenancy != tenancy || r.health == health[r.Instance] {
			continue
		}
		r.health = health[r.Instance]
		if e := a.newest(func(e *entry) bool { return e.AccessorID == r.AccessorID }); e != nil {
			a.checkSoon(e)
		}
	}
}
