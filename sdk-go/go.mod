module github.com/perigeemq/perigee/sdk-go

go 1.26.0
