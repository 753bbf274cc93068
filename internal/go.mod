module github.com/perigeemq/perigee/internal

go 1.26.0

require (
	github.com/cloudwego/kitex v0.16.3
	github.com/cloudwego/netpoll v0.7.2
	github.com/dustin/go-humanize v1.0.1
	github.com/google/go-cmp v0.7.0
	github.com/pelletier/go-toml/v2 v2.4.3
	github.com/perigeemq/perigee/proto v0.1.0
	github.com/spf13/pflag v1.0.9
)

require (
	github.com/bytedance/gopkg v0.1.4 // indirect
	github.com/cloudwego/gopkg v0.2.0 // indirect
	github.com/prometheus/client_golang v1.25.0
)
