package retry

import (
	"errors"
	"net"
)

// IsDialError reports whether err says that no connection could be made, to the host or to a proxy.
func IsDialError(err error) bool {
	op, ok := errors.AsType[*net.OpError](err)
	return ok && (op.Op == "dial" || op.Op == "proxyconnect")
}
