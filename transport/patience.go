package transport

import (
	"context"
	"net/http"

	"github.com/sluice/sluice/queue"
)

// patience says how long a request with no MaxWait may wait.
func patience(ctx context.Context, request any) queue.Patience {
	_, hasDeadline := ctx.Deadline()
	switch {
	case !hasDeadline && ctx.Value(http.ServerContextKey) != nil:
		return queue.Interactive
	case signedWithTime(request.(*http.Request)):
		return queue.Perishable
	}
	return queue.Patient
}
