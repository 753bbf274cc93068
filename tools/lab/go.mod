module github.com/perigeemq/perigee/tools/lab

go 1.26.0

require go.uber.org/goleak v1.3.0 // indirect
