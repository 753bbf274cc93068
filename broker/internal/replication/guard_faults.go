//go:build faults

package replication

import "os"

// powerGuardOff lets a fault run show that its checker sees the loss which the gate prevents.
var powerGuardOff = os.Getenv("PERIGEE_FAULT_NO_POWER_GUARD") == "1"
