// Command perigee runs, uses and inspects Perigee clusters. docs/cli.md describes it.
package main

import (
	"os"

	"github.com/perigeemq/perigee/tools/internal/cli"
)

func main() { os.Exit(cli.Main()) }
