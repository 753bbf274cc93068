module github.com/perigeemq/perigee/tools/lab

go 1.26.0
