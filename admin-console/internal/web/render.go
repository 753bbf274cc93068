package web

import (
	"bytes"
	"context"
	"fmt"
	"html/template"
	"maps"
	"net/http"
	"net/url"
	"strings"
	"sync"

	"github.com/perigeemq/perigee/internal/auth"
)

// view is what a template is given.
type view struct {
	url     *url.URL
	In, Out any
	// User is nil on a console without users, and on the login page.
	User *auth.User
}

// Admin reports whether the viewer may see messages and make changes.
func (v view) Admin() bool { return v.User.May(auth.Admin) }

// MayOpen reports whether the viewer may open the page of a problem. Of those, only dead letters show messages.
func (v view) MayOpen(page string) bool {
	return v.Admin() || !strings.HasPrefix(page, "/dead-letters/")
}

// Section is the first part of the path, which the navigation marks.
func (v view) Section() string {
	section, _, _ := strings.Cut(strings.TrimPrefix(v.url.Path, "/"), "/")
	return section
}

// Tab is the third part of the path.
func (v view) Tab() string { return append(strings.Split(v.url.Path, "/"), "", "")[3] }

func (v view) Query(name string) string { return v.url.Query().Get(name) }

// With returns this page's address with some parameters, given as names and values, replaced or left out.
func (v view) With(pairs ...any) string {
	query := v.url.Query()
	for i := 0; i+1 < len(pairs); i += 2 {
		query.Set(fmt.Sprint(pairs[i]), fmt.Sprint(pairs[i+1]))
	}
	maps.DeleteFunc(query, func(_ string, values []string) bool { return values[0] == "" })
	return strings.TrimSuffix(v.url.EscapedPath()+"?"+query.Encode(), "?")
}

// templateOf parses a page when it is first shown, which keeps the start of every command that links it quick.
func templateOf(name string) func() (*template.Template, error) {
	return sync.OnceValues(func() (*template.Template, error) {
		return template.New("layout.html").Funcs(functions).ParseFS(files, "templates/layout.html", "templates/parts.html", "templates/storage.html", "templates/growth.html", "templates/"+name+".html")
	})
}

func page[In, Out any](access access, path, name string, operation func(context.Context, In) (Out, error)) route {
	parsed := templateOf(name)
	return route{access: access, method: http.MethodGet, path: path, serve: func(w http.ResponseWriter, r *http.Request) error {
		in, out, err := perform(w, r, operation)
		if err != nil {
			return err
		}
		return render(w, r, http.StatusOK, parsed, in, out)
	}}
}

// submission is the page that answers a posted form. It is guarded and logged as a change.
func submission[In, Out any](path, name string, operation func(context.Context, In) (Out, error), summary string) route {
	r := page(changes, path, name, operation)
	r.method, r.summary = http.MethodPost, summary
	return r
}

// render writes nothing if it fails.
func render(w http.ResponseWriter, r *http.Request, status int, parsed func() (*template.Template, error), in, out any) error {
	t, err := parsed()
	if err != nil {
		return err
	}
	var html bytes.Buffer
	if err := t.Execute(&html, view{url: r.URL, In: in, Out: out, User: auth.UserOf(r.Context())}); err != nil {
		return err
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.WriteHeader(status)
	_, _ = html.WriteTo(w) // the caller has hung up
	return nil
}

var errorPage = templateOf("error")

func writeErrorPage(w http.ResponseWriter, r *http.Request, err error) {
	f := failureOf(err)
	if render(w, r, f.Status, errorPage, nil, f) != nil {
		writeJSONError(w, f)
	}
}
