package transport

import (
	"bytes"
	"io"
	"math/rand/v2"
	"net/http"
	"reflect"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/bridge"
	"github.com/sluice/sluice/internal/digest"
)

// This file tells apart calls that share a method and a path, as in gRPC, GraphQL or "?action=".

// maxFingerprinted bounds the content that is hashed, since a queue's lock may be held.
const maxFingerprinted = 16 << 10

// fingerprint returns a hash of a request's operation and body, or zero if it has neither.
// A request whose content cannot be seen is not known to be like any other, and gets a random number.
func fingerprint(request any) uint64 {
	operation, body, ok := contentOf(request)
	if !ok {
		return rand.Uint64() //nolint:gosec // it only has to differ from others
	}
	if operation == "" && len(body) == 0 {
		return 0
	}
	return digest.Add(digest.Of(operation), string(body))
}

// contentOf returns a request's operation and body, or what stands for them in gRPC.
func contentOf(request any) (operation string, body []byte, ok bool) {
	req := asHTTP(request)
	if rpc, isRPC := request.(bridge.Request); isRPC {
		body, ok = rpc.Message(maxFingerprinted)
		return req.Header.Get("X-Goog-Request-Params"), body, ok // Google's clients name a resource there
	}
	operation = operationOf(req.URL.RawQuery)
	if !hasBody(req) {
		return operation, nil, true
	}
	if req.ContentLength <= 0 || req.ContentLength > maxFingerprinted || !slices.Contains(snapshots, codeOf(req.GetBody)) {
		return "", nil, false
	}
	snapshot, _ := req.GetBody()
	body = make([]byte, req.ContentLength)
	_, err := io.ReadFull(snapshot, body)
	return operation, body, err == nil
}

// operationNames are the query parameters with which APIs choose among the operations of one path.
// The rest of a query is left out, since nonces and page tokens would make every call unlike the last.
var operationNames = []string{"action", "method", "op", "operation", "operationName", "cmd", "command", "function"}

// operationOf returns the parameter of a URL's query that names an operation, or "".
func operationOf(rawQuery string) string {
	for parameter := range strings.SplitSeq(rawQuery[:min(len(rawQuery), maxFingerprinted)], "&") {
		name, _, _ := strings.Cut(parameter, "=")
		if slices.ContainsFunc(operationNames, func(known string) bool { return strings.EqualFold(name, known) }) {
			return parameter
		}
	}
	return ""
}

// snapshots holds the code of each GetBody that is known to return a reader of its own over
// memory: net/http's three, and Sluice's. Any other may block, or rewind the body that is being sent.
var snapshots = func() []uintptr {
	known := []uintptr{codeOf(wholeBody(nil).open)}
	for _, body := range []io.Reader{bytes.NewBufferString("a"), bytes.NewReader([]byte("a")), strings.NewReader("a")} {
		req, _ := http.NewRequest(http.MethodPost, "/", body) //nolint:noctx // it is never sent
		known = append(known, codeOf(req.GetBody))
	}
	return known
}()

func codeOf(getBody func() (io.ReadCloser, error)) uintptr { return reflect.ValueOf(getBody).Pointer() }
