package transport_test

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport"
)

// operations holds ways in which calls to one path say what they are.
var operations = map[string]func(name string) (query string, body io.Reader){
	"a string":  func(name string) (string, io.Reader) { return "", strings.NewReader(name) },
	"bytes":     func(name string) (string, io.Reader) { return "", bytes.NewReader([]byte(name)) },
	"a buffer":  func(name string) (string, io.Reader) { return "", bytes.NewBufferString(name) },
	"a copy":    func(name string) (string, io.Reader) { return "", io.MultiReader(strings.NewReader(name)) },
	"the query": func(name string) (string, io.Reader) { return "?v=2&Action=" + name, nil },
}

// operate posts an operation, named in one of those ways.
func operate(ctx context.Context, t *testing.T, tr *transport.Transport, way, name string) {
	t.Helper()
	query, body := operations[way](name)
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://api.test/graphql"+query, body)
	require.NoError(t, err)
	if body != nil {
		req.ContentLength = int64(len(name))
	}
	resp, err := tr.RoundTrip(req)
	require.NoError(t, err)
	require.NoError(t, resp.Body.Close())
}

func TestAHintIsAFactOnlyForTheOperationThatDrewIt(t *testing.T) {
	for way := range operations {
		bubble(t, way, func(t *testing.T) {
			r := hostRig(t, transport.Host{MaxAttempts: 1}, retryAfter("5"), ok200)
			for _, name := range []string{"export", "search", "export"} {
				operate(t.Context(), t, r.Transport, way, name)
				time.Sleep(time.Millisecond)
			}
			assert.Equal(t, times{0, time.Millisecond, 5 * sec}, r.sent())
		})
	}
}

func TestAReceiptsThrottlePausesEveryOperationOfItsPath(t *testing.T) {
	bubble(t, "", func(t *testing.T) {
		r := newRig(t, transport.Config{}, ok200)
		ctx, receipt := queue.Track(t.Context())
		operate(ctx, t, r.Transport, "a string", "export")
		receipt.Throttled(5 * sec)
		operate(t.Context(), t, r.Transport, "a string", "search")
		assert.Equal(t, times{0, 5 * sec}, r.sent())
	})
}

func TestAnUnknownGetBodyIsNotCalledForAFingerprint(t *testing.T) {
	bubble(t, "", func(t *testing.T) {
		r := hostRig(t, transport.Host{MaxAttempts: 1}, retryAfter("5"))
		req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "https://api.test/", strings.NewReader("a"))
		require.NoError(t, err)
		req.GetBody = func() (io.ReadCloser, error) { panic("it might rewind the body that is being sent") }
		resp, err := r.RoundTrip(req)
		require.NoError(t, err)
		require.NoError(t, resp.Body.Close())
		assert.Equal(t, http.StatusTooManyRequests, resp.StatusCode)
	})
}
