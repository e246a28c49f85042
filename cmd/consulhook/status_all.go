package main

import (
	"fmt"
	"io"
	"slices"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	nomadapi "github.com/hashicorp/nomad/api"
	"github.com/spf13/cobra"

	"github.com/consulhook/consulhook/internal/consul"
	"github.com/consulhook/consulhook/internal/fleet"
	"github.com/consulhook/consulhook/internal/nomad"
	"github.com/consulhook/consulhook/internal/request"
)

// statusRetry rides out a rate limit, yet is short: someone waits for the answer.
var statusRetry = request.Retry{For: 3 * time.Second}

func (f *statusFlags) showAll(cmd *cobra.Command) error {
	consulClient, err := consul.New(consulapi.DefaultConfig(), statusRetry)
	if err != nil {
		return err
	}
	nomadClient, err := nomad.New(nomadapi.DefaultConfig(), statusRetry)
	if err != nil {
		return err
	}
	nodes, err := fleet.List(cmd.Context(), consulClient, nomadClient)
	if err != nil {
		return err
	}
	if f.json {
		err = jsonEncoder(cmd).Encode(map[string][]fleet.Node{"nodes": nodes})
	} else {
		err = printNodes(cmd.OutOrStdout(), nodes)
	}
	unwell := func(node fleet.Node) bool { return len(node.Problems) > 0 || f.strict && node.State == fleet.Absent }
	if err == nil && slices.ContainsFunc(nodes, unwell) {
		return exitStatus(exitFailed)
	}
	return err
}

// printNodes puts the unhealthy nodes last, where a long list leaves them on the screen.
func printNodes(w io.Writer, nodes []fleet.Node) error {
	rows, count := [][]string{{"NODE", "ID", "STATE", "VERSION", "PROBLEM"}}, map[fleet.State]int{}
	for _, state := range []fleet.State{fleet.Healthy, fleet.Absent, fleet.Unhealthy} {
		for _, node := range nodes {
			if node.State != state {
				continue
			}
			count[state]++
			problems := node.Problems
			if node.Unused {
				problems = append(problems, fleet.NotCalled)
			}
			if len(problems) == 0 {
				problems = []string{""}
			}
			for _, problem := range problems {
				rows = append(rows, []string{node.Name, fmt.Sprintf("%.8s", node.ID), string(state), node.Version, problem})
			}
		}
	}
	if err := printTable(w, rows); err != nil {
		return err
	}
	_, err := fmt.Fprintf(w, "\n%d healthy, %d unhealthy, %d with no proxy\n", count[fleet.Healthy], count[fleet.Unhealthy], count[fleet.Absent])
	return err
}
