package auth

import "net/http"

// VerifyBasic is Verify for a request's HTTP Basic credentials.
func (u *Users) VerifyBasic(r *http.Request) (*User, error) {
	name, secret, _ := r.BasicAuth()
	return u.Verify(name, secret)
}

// RequireBasic passes on only the requests whose HTTP Basic credentials are those of a user with the right
// on the cluster. It answers the others with 401 or 403. The handler finds the user with UserOf.
func (u *Users) RequireBasic(right Right, next http.Handler) http.Handler {
	if u == nil {
		return next
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		user, err := u.VerifyBasic(r)
		if err != nil {
			w.Header().Set("WWW-Authenticate", `Basic realm="Perigee"`)
			http.Error(w, err.Error(), http.StatusUnauthorized)
			return
		}
		if err := user.Cluster(right); err != nil {
			http.Error(w, err.Error(), http.StatusForbidden)
			return
		}
		next.ServeHTTP(w, r.WithContext(WithUser(r.Context(), user)))
	})
}
