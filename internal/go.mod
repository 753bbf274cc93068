module github.com/perigeemq/perigee/internal

go 1.26.0

require (
	github.com/dustin/go-humanize v1.0.1
	github.com/pelletier/go-toml/v2 v2.4.3
	github.com/prometheus/client_golang v1.25.0
	github.com/spf13/pflag v1.0.9
)
