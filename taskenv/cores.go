package taskenv

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"
)

// coresDevice is the type of the made-up device that lists a task's reserved
// cores. Nomad sends them, but [api.Allocation] has no field for them.
const coresDevice = "consulhook-reserved-cores"

// Allocation is an [api.Allocation] that keeps its tasks' reserved cores when it is
// decoded from Nomad's JSON. Without them, a task that has some lacks NOMAD_CPU_CORES.
type Allocation struct{ api.Allocation }

// UnmarshalJSON implements [json.Unmarshaler].
func (a *Allocation) UnmarshalJSON(encoded []byte) error {
	var sent struct {
		AllocatedResources struct {
			Tasks map[string]struct {
				CPU struct{ ReservedCores []uint16 }
			}
		}
	}
	if err := json.Unmarshal(encoded, &a.Allocation); err != nil {
		return err
	}
	if err := json.Unmarshal(encoded, &sent); err != nil {
		return err
	}
	for name, task := range sent.AllocatedResources.Tasks {
		if len(task.CPU.ReservedCores) > 0 && a.AllocatedResources != nil && a.AllocatedResources.Tasks[name] != nil {
			ReserveCores(a.AllocatedResources.Tasks[name], task.CPU.ReservedCores...)
		}
	}
	return nil
}

// ReserveCores records the cores that a task has to itself.
func ReserveCores(task *api.AllocatedTaskResources, cores ...uint16) {
	cores = slices.Compact(slices.Sorted(slices.Values(cores)))
	var runs []string
	for len(cores) > 0 {
		last := 0
		for last+1 < len(cores) && cores[last+1] == cores[last]+1 {
			last++
		}
		run := fmt.Sprint(cores[0])
		if last > 0 {
			run += fmt.Sprint("-", cores[last])
		}
		runs, cores = append(runs, run), cores[last+1:]
	}
	task.Devices = append(task.Devices, &api.AllocatedDeviceResource{Type: coresDevice, Name: strings.Join(runs, ",")})
}

// reservedCores returns them as a cpuset, such as "0-2,5", or "" if none are recorded.
func reservedCores(task *api.AllocatedTaskResources) string {
	for _, device := range task.Devices {
		if device != nil && device.Type == coresDevice {
			return device.Name
		}
	}
	return ""
}
