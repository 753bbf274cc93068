module github.com/perigeemq/perigee/tools

go 1.26.0

require (
	github.com/rogpeppe/go-internal v1.16.0
	github.com/spf13/cobra v1.10.2
	golang.org/x/term v0.49.0
)

require github.com/go-json-experiment/json v1.27.2 // indirect
