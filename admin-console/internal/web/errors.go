package web

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/perigeemq/perigee/admin-console/internal/api"
	"github.com/perigeemq/perigee/internal/auth"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/rpc"
	perigee "github.com/perigeemq/perigee/sdk-go"
)

// Failure is an error as the API gives it.
type Failure struct {
	Status  int    `json:"-"`
	Code    string `json:"code" doc:"Such as TopicNotFound, InvalidArgument or NoNameServer."`
	Message string `json:"message"`
	// Results are those of a request with a list of messages or receipts.
	Results []api.Outcome `json:"results,omitempty" doc:"What became of each message or receipt, if the request got as far as trying them."`
}

func (f *Failure) Error() string { return f.Message }

func refuse(status int, code, format string, args ...any) *Failure {
	return &Failure{Status: status, Code: code, Message: fmt.Sprintf(format, args...)}
}

// statuses is searched in order, since an error can match several codes.
var statuses = []struct {
	status int
	codes  []errcode.Code
}{
	{http.StatusBadRequest, []errcode.Code{errcode.InvalidArgument, errcode.BadFilter, errcode.Unsupported}},
	{http.StatusRequestEntityTooLarge, []errcode.Code{errcode.TooLarge}},
	{http.StatusNotFound, []errcode.Code{errcode.TopicNotFound, errcode.GroupNotFound, errcode.MessageNotFound}},
	{http.StatusConflict, []errcode.Code{
		errcode.TopicExists, errcode.TopicPaused, errcode.GroupConflict, errcode.ChangeConflict, errcode.ChangeAborted,
		errcode.AlreadyDecided, errcode.LimitReached, errcode.LeaseLost,
	}},
}

func failureOf(err error) *Failure {
	if f, ok := errors.AsType[*Failure](err); ok {
		return f
	}
	f := classify(err)
	f.Message = forConsole(f.Message)
	if items, ok := errors.AsType[*api.FailedItems](err); ok {
		// Any other status could be taken to say that nothing was done.
		if f.Results = items.Results; items.Failed < len(items.Results) {
			f.Status, f.Code = http.StatusConflict, "PartlyFailed"
		}
	}
	return f
}

func classify(err error) *Failure {
	switch {
	case errors.Is(err, perigee.ErrNoReply):
		return refuse(http.StatusGatewayTimeout, "NoReply", "%v", err)
	case errors.Is(err, perigee.ErrRequestFailed):
		return refuse(http.StatusFailedDependency, "RequestFailed", "%v", err)
	case errors.Is(err, errcode.OutcomeUnknown):
		return refuse(http.StatusServiceUnavailable, "OutcomeUnknown", "%v", err)
	case errors.Is(err, api.ErrCallerRefused) && errors.Is(err, errcode.Unauthenticated):
		return refuse(http.StatusUnauthorized, "Unauthenticated", "%v", err)
	case errors.Is(err, api.ErrCallerRefused):
		return refuse(http.StatusForbidden, "Forbidden", "%v", err)
	case errors.Is(err, auth.ErrThrottled):
		return refuse(http.StatusTooManyRequests, "TooManyFailures", "%v", err)
	case errors.Is(err, rpc.ErrWithheld):
		return refuse(http.StatusBadRequest, "CredentialsNeeded", "%v; enter a user and a secret for it, or add them to the console's other_nameservers", err)
	case errors.Is(err, errcode.Unauthenticated), errors.Is(err, errcode.Forbidden): // no fault of the viewer's
		return refuse(http.StatusBadGateway, "ConsoleRefused", "the cluster refuses the console itself; check its user and secret_file settings (%v)", err)
	}
	for _, s := range statuses {
		for _, code := range s.codes {
			if errors.Is(err, code) {
				return refuse(s.status, code.Error(), "%v", err)
			}
		}
	}
	code := errcode.Of(err)
	switch {
	case code != errcode.Internal:
		return refuse(http.StatusServiceUnavailable, code.Error(), "%v", err)
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, context.Canceled):
		return refuse(http.StatusServiceUnavailable, "Timeout", "the cluster did not answer in time (%v)", err)
	}
	return refuse(http.StatusInternalServerError, code.Error(), "%v", err)
}

func writeJSONError(w http.ResponseWriter, err error) {
	f := failureOf(err)
	writeJSON(w, f.Status, f)
}
