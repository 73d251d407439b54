package preset

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"net/url"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/memo"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

func model(req *http.Request) string { return prompt(req).field("model") }

// post returns a request as stripe-go makes one: a body, and no ContentLength.
func post(contentType, body string) *http.Request {
	get := func() (io.ReadCloser, error) { return io.NopCloser(strings.NewReader(body)), nil }
	req := &http.Request{Method: http.MethodPost, URL: &url.URL{}, Header: http.Header{"Content-Type": {contentType}}, GetBody: get}
	req.Body, _ = get()
	return req
}

func TestModelIsFound(t *testing.T) {
	var upload bytes.Buffer
	w := multipart.NewWriter(&upload)
	require.NoError(t, errors.Join(w.WriteField("file", strings.Repeat("x", 50_000)), w.WriteField("model", "m"), w.Close()))
	assert.Equal(t, "m", model(post(w.FormDataContentType(), upload.String())))

	for body, want := range map[string]string{
		"{\t\"model\" :\n\"m\" }":                             "m",
		`{"a":{"model":"x"},"b":["model","x"],"model":"m"}`:   "m",
		`{"a":"\\","b":"\",\"model\":\"x","model":"m"}`:       "m",
		`{"mod\u0065l":"ft:\u006d"}`:                          "ft:m",
		`{"model":{"model":"x"}}`:                             "",
		`{"model":["x"]}`:                                     "",
		`[{"model":"x"}]`:                                     "",
		`{"model":"x`:                                         "",
		`{}{"model":"x"}`:                                     "",
		`{"model":"` + strings.Repeat("x", 2*maxField) + `"}`: "",
		``: "",
	} {
		assert.Equal(t, want, model(post("application/json", body)), body)
	}
}

func TestFormFieldIsNotFoundInsideAnother(t *testing.T) {
	// The buffer fills just as "token=" begins.
	body := "text=" + strings.Repeat("x", 4*maxField-len("text=")) + "token=x&z=1"
	assert.Empty(t, fieldOf(post("application/x-www-form-urlencoded; charset=utf-8", body), "token"))
}

func TestLongBodyIsNotHeld(t *testing.T) {
	req := post("application/json", `{"messages":[{"content":"`+strings.Repeat("x", 2<<20)+`"}],"model":"m"}`)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	assert.Equal(t, "m", model(req))
	runtime.ReadMemStats(&after)
	assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(256<<10))
}

// endless counts what is read of a body that never ends.
type endless struct{ read int }

func (e *endless) Read(p []byte) (int, error) {
	e.read += len(p)
	return len(p), nil
}

func TestReadingIsBounded(t *testing.T) {
	var body endless
	req := post("application/x-www-form-urlencoded", "")
	req.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(&body), nil }
	assert.Empty(t, model(req))
	assert.Equal(t, maxBody, body.read)
}

func TestSharedReaderIsLeftRewound(t *testing.T) {
	const body = `{"model":"m"}`
	shared := strings.NewReader(body)
	req := post("application/json", "")
	req.Body = io.NopCloser(shared)
	req.GetBody = func() (io.ReadCloser, error) {
		_, err := shared.Seek(0, io.SeekStart)
		return io.NopCloser(shared), err
	}
	assert.Equal(t, "m", model(req))
	assert.NoError(t, iotest.TestReader(req.Body, []byte(body)))
}

func TestStreamIsNotTouched(t *testing.T) {
	const body = `{"model":"m"}`
	for _, get := range []func() (io.ReadCloser, error){nil, func() (io.ReadCloser, error) { return nil, io.ErrClosedPipe }} {
		req := post("application/json", body)
		req.GetBody = get
		assert.Empty(t, model(req))
		assert.NoError(t, iotest.TestReader(req.Body, []byte(body)))
	}
}

func FuzzModelAgreesWithEncodingJSON(f *testing.F) {
	f.Add(`{"a":[1,{"model":"x"},"\\"],"model":"m\u00e9","b":null}`)
	f.Add(`{"model":"a","model":{}}`)
	f.Add(`{"model":-1.5e3}`)
	f.Add(`{"system":"a\\\"é\u00e9 and some more words\n","messages":[{"type":"text","data":"x","cache_control":{}}],"input":[1,2]}`)
	f.Fuzz(func(t *testing.T, body string) {
		got := summarize(post("application/json", body), promptFields)
		require.GreaterOrEqual(t, got.text, 0)
		require.LessOrEqual(t, got.text, len(body))
		inPieces := summary{names: promptFields}
		inPieces.readJSON(iotest.OneByteReader(strings.NewReader(body)))
		require.Equal(t, got, inPieces)
		var object map[string]json.RawMessage
		if json.Unmarshal([]byte(body), &object) != nil || len(body) > maxField {
			return
		}
		require.True(t, got.complete || object == nil)
		var want string
		if raw := object["model"]; json.Unmarshal(raw, &want) != nil && len(raw) > 0 && bytes.ContainsAny(raw[:1], "-0123456789") {
			want = string(raw)
		}
		require.Equal(t, want, got.field("model"))
	})
}

func TestTextIsCountedWhereverItsEscapesFall(t *testing.T) {
	for before := range 20 {
		for escape, size := range map[string]int{`\"`: 1, `\\`: 1, `\n`: 1, `\u003c`: 1, `\u00e9`: 2, `\u4E2D`: 3, `\ud83d\ude00`: 4} {
			text := strings.Repeat("\xa2", before) + escape + escape + "#]!\xdc and on" // near misses for a quote or a backslash
			got := summarize(post("application/json", `{"":"`+text+`","":1}`), nil)
			assert.True(t, got.complete, text)
			assert.Equal(t, len(text)-2*len(escape)+2*size, got.text, text)
		}
	}
}

// A countedBody counts the bytes that are read of it.
type countedBody struct {
	io.ReadCloser
	read *int
}

func (b countedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	*b.read += n
	return n, err
}

func TestKeyAndEstimateReadTheBodyOnce(t *testing.T) {
	const body = `{"messages":[{"content":"Hello"}],"model":"m"}`
	for _, host := range []transport.Host{OpenAI(), Anthropic()} {
		tr, err := transport.New(transport.Config{Base: transporttest.New(transporttest.Config{}), Hosts: map[string]transport.Host{"*": host}})
		require.NoError(t, err)
		req, read := post("application/json", body), 0
		req.GetBody = func() (io.ReadCloser, error) { return countedBody{io.NopCloser(strings.NewReader(body)), &read}, nil }
		resp, err := tr.RoundTrip(req)
		require.NoError(t, err)
		require.NoError(t, resp.Body.Close())
		assert.Equal(t, len(body), read)
	}
}

func TestACopyOfARequestWithAnotherBodyIsReadAfresh(t *testing.T) {
	shared := memo.Attach(post("application/json", `{"model":"first"}`))
	require.Equal(t, "first", model(shared))
	changed := shared.Clone(shared.Context())
	changed.GetBody = post("application/json", `{"model":"second"}`).GetBody
	assert.Equal(t, "second", model(changed))
	assert.Equal(t, "first", model(shared))
}

// Stores keep caps under these keys. There are more of them than the cache has room for.
func TestKeysAreTheirNameAndADigestOfTheirCredentials(t *testing.T) {
	for range 2 {
		for i := range 3 * len(recentKeys) {
			name, secret := strconv.Itoa(i%3), strings.Repeat("s", i/3%300)+strconv.Itoa(i/3)
			sum := sha256.Sum256([]byte(secret + "\n"))
			require.Equal(t, fmt.Sprintf("%s %x", name, sum[:12]), keyOf(name, secret, ""))
		}
	}
	assert.Zero(t, testing.AllocsPerRun(10, func() { keyOf("name", "secret", "account") }))
}

func BenchmarkSummarize(b *testing.B) {
	body := `{"messages":[` + strings.Repeat(`{"role":"user","content":"`+strings.Repeat("Some words. ", 80)+`"},`, 100) + `{}],"model":"m"}`
	req := post("application/json", body)
	b.SetBytes(int64(len(body)))
	for b.Loop() {
		summarize(req, promptFields)
	}
}

func TestCredentialsInOtherPlacesMakeOtherKeys(t *testing.T) {
	seen := map[string]bool{}
	for _, credentials := range [][]string{{""}, {"", ""}, {"a"}, {"", "a"}, {"a", ""}, {"a", "b"}, {"b", "a"}, {"a", "", "b"}} {
		key := keyOf("name", credentials...)
		assert.False(t, seen[key], "%q", credentials)
		seen[key] = true
	}
}
