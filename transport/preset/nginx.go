package preset

import (
	"net/http"

	"github.com/sluice/sluice/transport"
)

// Nginx is for a host behind nginx's limit_req or limit_conn, which turn calls
// away with a 503 unless told otherwise. Set Limit if you know the rate; else it
// is learned.
//
// A 503 slows the host as a 429 does, but the call is sent again only if it is safe
// to repeat. Not even nginx's own error page proves that the application did
// nothing, since error_page can give that same page after a timeout. If the server
// is yours, set limit_req_status and limit_conn_status to 429: then any call that
// is turned away is sent again.
//
// See https://nginx.org/en/docs/http/ngx_http_limit_req_module.html.
func Nginx() transport.Host { return transport.Host{Classify: classifyNginx} }

func classifyNginx(a *transport.Answer, v transport.Verdict) transport.Verdict {
	if status(a) == http.StatusServiceUnavailable {
		v.Slow = transport.SlowQueue
	}
	return v
}
