package web

import (
	"encoding/json"
	"net/http"
	"time"

	"github.com/perigeemq/perigee/admin-console/internal/api"
)

// receiving is the endpoint of a long poll. Messages that do not reach the caller's connection are given back.
func receiving(s *api.Service, path, summary string) route {
	route := endpoint(receives, http.MethodPost, path, s.Receive, summary)
	route.serve = func(w http.ResponseWriter, r *http.Request) error {
		_, jobs, err := perform(w, r, s.Receive)
		if err != nil {
			return err
		}
		if r.Context().Err() != nil || writeJobs(w, jobs) != nil {
			s.Abandon(r.Context(), jobs)
			panic(http.ErrAbortHandler) // so that the caller does not work on what is no longer its own
		}
		return nil
	}
	return route
}

func writeJobs(w http.ResponseWriter, jobs api.Jobs) error {
	connection := http.NewResponseController(w)
	if err := connection.SetWriteDeadline(time.Now().Add(readTimeout)); err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/json")
	if err := json.NewEncoder(w).Encode(jobs); err != nil {
		return err
	}
	return connection.Flush()
}
