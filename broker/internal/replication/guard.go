//go:build !faults

package replication

const powerGuardOff = false
