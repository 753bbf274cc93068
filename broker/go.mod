module github.com/perigeemq/perigee/broker

go 1.26.0

require (
	github.com/dgraph-io/ristretto/v2 v2.4.2
	github.com/hashicorp/raft v1.7.3
	golang.org/x/sync v0.25.0
)
