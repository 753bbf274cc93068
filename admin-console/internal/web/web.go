// Package web serves the operations of package api over HTTP: as JSON, and as pages.
//
// Pages are drawn on the server and only read. Whatever changes the cluster goes through the JSON API, which
// static/console.js calls for a page's forms.
package web

import (
	"cmp"
	"context"
	"embed"
	"encoding/json"
	"log/slog"
	"mime"
	"net/http"
	"path"
	"reflect"
	"strings"
	"time"

	"github.com/perigeemq/perigee/admin-console/internal/api"
	"github.com/perigeemq/perigee/admin-console/internal/login"
	"github.com/perigeemq/perigee/internal/auth"
	perigee "github.com/perigeemq/perigee/sdk-go"
)

const (
	apiPrefix = "/api/v1"
	// LongestRequest bounds the work for a change or a download, and readTimeout that for anything else.
	LongestRequest = 5 * time.Minute
	readTimeout    = 30 * time.Second
)

//go:embed static templates
var files embed.FS

type route struct {
	access       access
	method, path string
	serve        func(http.ResponseWriter, *http.Request) error
	adminsChange bool
	// These describe an endpoint of the API.
	summary string
	in, out reflect.Type
}

func isAPI(path string) bool { return strings.HasPrefix(path, "/api/") }

type server struct {
	service *api.Service
	hosts   []string
	users   *auth.Users
	logins  *login.Book // nil without users
	logger  *slog.Logger
	// lanes serve applications, and operators all other requests.
	lanes     map[access]*lane
	operators *lane
}

// New returns the console's handler. It answers to the given host names, to localhost, and to the address
// at which a request arrived. With nil users there is no login.
func New(service *api.Service, hosts []string, users *auth.Users, logger *slog.Logger) http.Handler {
	s := &server{service: service, hosts: hosts, users: users, logger: logger}
	s.lanes, s.operators = newLanes()
	if users != nil {
		s.logins = login.New(users)
	}
	mux := http.NewServeMux()
	for _, r := range routes(s) {
		mux.Handle(r.method+" "+r.path, s.handler(r))
	}
	mux.Handle("/", s.handler(route{access: reads, serve: func(_ http.ResponseWriter, r *http.Request) error {
		return refuse(http.StatusNotFound, "NoSuchRoute", "nothing answers %s %.200q here; "+apiPrefix+"/openapi.json lists the API", r.Method, r.URL.Path)
	}}))
	return mux
}

func (s *server) handler(route route) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		setSecurityHeaders(w.Header())
		if err := s.admit(route, r); err != nil {
			writeJSONError(w, err) // not a page, which would load more from a host that is not ours
			return
		}
		serve := route.serve // a public route is not counted, so that strangers cannot use up the limit
		if route.access != public {
			user, secret, err := s.identify(r)
			if err != nil {
				askForLogin(w, r, err)
				return
			}
			r = r.WithContext(api.WithCaller(r.Context(), user, perigee.Secret(secret)))
			serve = func(w http.ResponseWriter, r *http.Request) error { return s.serveUser(route, w, r) }
		}
		switch err := serve(w, r); {
		case err == nil:
		case isAPI(r.URL.Path):
			writeJSONError(w, err)
		default:
			writeErrorPage(w, r, err)
		}
	}
}

// serveUser serves a request whose user is known.
func (s *server) serveUser(route route, w http.ResponseWriter, r *http.Request) (err error) {
	user := auth.UserOf(r.Context())
	mutates := route.access == changes || route.adminsChange && user.May(auth.Admin)
	if mutates {
		c := &change{}
		r = r.WithContext(withChange(r.Context(), c))
		defer func() { c.log(s.logger, route, r, err) }()
	}
	if err := authorize(user, route.access, r); err != nil {
		return err
	}
	lane := cmp.Or(s.lanes[route.access], s.operators)
	timeout := lane.timeout
	if route.access == changes || route.out == reflect.TypeFor[api.Download]() {
		timeout = LongestRequest
	}
	ctx, cancel := context.WithTimeout(r.Context(), timeout)
	defer cancel()
	patience, stop := context.WithTimeout(ctx, readTimeout)
	leave, err := lane.enter(patience, user)
	if stop(); err != nil {
		return err
	}
	defer leave()
	r.Body = http.MaxBytesReader(w, r.Body, lane.maxBody)
	err = route.serve(w, r.WithContext(ctx))
	if mutates {
		s.service.Changed()
	}
	return err
}

// perform reads an operation's input from a request, and runs it.
func perform[In, Out any](w http.ResponseWriter, r *http.Request, operation func(context.Context, In) (Out, error)) (in In, out Out, err error) {
	if err := bind(&in, w, r); err != nil {
		return in, out, err
	}
	noteRequest(r.Context(), in)
	out, err = operation(r.Context(), in)
	return in, out, err
}

func endpoint[In, Out any](access access, method, path string, operation func(context.Context, In) (Out, error), summary string) route {
	serve := func(w http.ResponseWriter, r *http.Request) error {
		_, out, err := perform(w, r, operation)
		if err != nil {
			return err
		}
		if download, ok := any(out).(api.Download); ok {
			writeDownload(w, download)
		} else {
			writeJSON(w, http.StatusOK, out)
		}
		return nil
	}
	return route{access: access, method: method, path: path, serve: serve, summary: summary, in: reflect.TypeFor[In](), out: reflect.TypeFor[Out]()}
}

func writeJSON(w http.ResponseWriter, status int, value any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(value) // the caller has hung up
}

// writeDownload never lets a browser show the file, whatever it holds.
func writeDownload(w http.ResponseWriter, download api.Download) {
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("Content-Disposition", mime.FormatMediaType("attachment", map[string]string{"filename": download.Name}))
	if download.Write(w) != nil {
		panic(http.ErrAbortHandler) // so that a part of a file does not pass for the whole
	}
}

// assetTypes is spelt out, because a system's own table can be wrong, and browsers are told not to guess.
var assetTypes = map[string]string{
	".css": "text/css; charset=utf-8", ".js": "text/javascript; charset=utf-8", ".svg": "image/svg+xml", ".json": "application/json",
}

func asset(access access, pattern string) route {
	return route{access: access, method: http.MethodGet, path: pattern, serve: func(w http.ResponseWriter, r *http.Request) error {
		name := path.Base(r.URL.Path)
		content, err := files.ReadFile("static/" + name)
		if err != nil || (name == "openapi.json") != isAPI(r.URL.Path) { // that one is not public
			return refuse(http.StatusNotFound, "NoSuchRoute", "the console has no file %.200q", name)
		}
		w.Header().Set("Content-Type", assetTypes[path.Ext(name)])
		_, _ = w.Write(content) // the caller has hung up
		return nil
	}}
}
