module github.com/perigeemq/perigee/nameserver

go 1.26.0
