//go:build !linux

package testutil

// removeLeftovers has only the stop of the jobs to rely on here.
func removeLeftovers(_, _ string) error { return nil }
