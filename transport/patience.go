package transport

import (
	"context"
	"net/http"
)

// patience reports whether a server's handler waits for a request with no deadline, and whether the request goes stale.
func patience(ctx context.Context, request any) (isAwaited, goesStale bool) {
	_, hasDeadline := ctx.Deadline()
	if !hasDeadline && (ctx.Value(http.ServerContextKey) != nil || isInRPCHandler(request)) {
		return true, false
	}
	return false, signedWithTime(asHTTP(request))
}
