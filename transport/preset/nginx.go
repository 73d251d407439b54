package preset

import (
	"bytes"
	"net/http"

	"github.com/sluice/sluice/transport"
)

// Nginx is for a host behind nginx's limit_req or limit_conn, which turn calls
// away with a 503 unless told otherwise. Set Limit if you know the rate; else it
// is learned.
//
// A 503 with nginx's own error page never reached the application, so it counts
// as a 429, and any method is sent again. Any other 503 slows the host too, but
// may come from an application that has acted, and is sent again only if safe.
//
// See https://nginx.org/en/docs/http/ngx_http_limit_req_module.html.
func Nginx() transport.Host { return transport.Host{Classify: classifyNginx} }

func classifyNginx(a *transport.Answer, v transport.Verdict) transport.Verdict {
	if status(a) != http.StatusServiceUnavailable {
		return v
	}
	page := a.Peek()
	if bytes.Contains(page, []byte("<title>503 Service Temporarily Unavailable</title>")) && bytes.Contains(page, []byte("<center>nginx")) {
		return turnedAway(transport.SlowQueue, v.After)
	}
	v.Slow = transport.SlowQueue
	return v
}
