module github.com/perigeemq/perigee/admin-console

go 1.26.0
