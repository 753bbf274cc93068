// Command perigee-driver is the benchmark's client of Perigee. Its one argument is the address to listen on.
package main

import (
	"fmt"
	"os"

	"github.com/perigeemq/perigee/tools/lab/bench/driver"
)

func main() {
	if len(os.Args) != 2 {
		fmt.Fprintln(os.Stderr, "usage: perigee-driver 127.0.0.1:PORT")
		os.Exit(2)
	}
	fmt.Fprintln(os.Stderr, "perigee-driver:", driver.Serve(os.Args[1]))
	os.Exit(1)
}
