package nomad

import "github.com/hashicorp/nomad/api"

// HasEnded reports whether none of an allocation's tasks runs, which a terminal
// status alone does not prove. The servers call an allocation lost without hearing
// from it, and a client calls it failed or complete while its other tasks stop.
func HasEnded(clientStatus string, tasks map[string]*api.TaskState) bool {
	for _, task := range tasks {
		if task != nil && task.State != "dead" {
			return false
		}
	}
	if clientStatus == api.AllocClientStatusLost {
		return len(tasks) > 0
	}
	return clientStatus == api.AllocClientStatusComplete || clientStatus == api.AllocClientStatusFailed
}
