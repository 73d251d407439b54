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
	case !hasDeadline && (ctx.Value(http.ServerContextKey) != nil || isInRPCHandler(request)):
		return queue.Interactive
	case signedWithTime(asHTTP(request)):
		return queue.Perishable
	}
	return queue.Patient
}
