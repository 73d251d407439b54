package statuspage_test

import (
	"encoding/json"
	"flag"
	"fmt"
	"html"
	"maps"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/testserver"
	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/memstore"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/transporttest"
)

var (
	picture     = flag.String("picture", "", "draw the page into this PNG `file`, such as ../../docs/statuspage.png")
	pictureSize = flag.String("picture.size", "1240,848", "the picture's `width,height`")
)

// busyAfternoon plays some traffic in virtual time, with a call to each extra host, and returns the page.
func busyAfternoon(t *testing.T, extraHosts ...string) (page *httptest.ResponseRecorder) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(time.Until(time.Date(2027, time.March, 22, 14, 7, 0, 0, time.UTC)))
		r := newRig(t, transport.Config{
			Store: memstore.New(),
			Base: transporttest.New(transporttest.Config{
				Latency: func() time.Duration { return 180 * time.Millisecond },
				Rules: []transporttest.Rule{
					{Route: "/repos/", Limit: transporttest.FixedWindow(500, time.Hour), Headers: transporttest.QuotaHeaders("")},
				},
			}),
			Hosts: hosts{
				"sms.example.com": {Limit: throttle.Daily(2000, time.UTC)},
				"pay.example.com": {
					Limit: throttle.Token(25, time.Second, 100), MaxInFlight: 20,
					Routes: map[string]transport.Route{"/v1/refunds/": {Limit: throttle.Window(30, time.Minute)}},
				},
				"llm.example.com": {
					Limit: throttle.Window(90_000, time.Minute).Of("tokens"), Overall: throttle.Monthly(50_000, time.UTC),
					Key: transport.KeyByHeader("Authorization"),
				},
			},
		})
		for range 140 {
			r.call(t.Context(), "code.example.com", "/repos")
		}
		r.call(queue.WithCost(t.Context(), 740), "sms.example.com", "")
		require.NoError(t, r.Pause(t.Context(), "sms.example.com", 45*time.Minute))
		r.start(6, "sms.example.com", "")
		for i, tokens := range []int{61_500, 12_800} {
			ctx := transport.WithKey(queue.WithUnits(t.Context(), "tokens", tokens), fmt.Sprint("SECRET", i))
			r.call(queue.WithCost(ctx, 21_370), "llm.example.com", "")
		}
		for _, host := range extraHosts {
			r.call(t.Context(), host, "")
		}
		r.start(48, "pay.example.com", "/v1/refunds")
		time.Sleep(12 * time.Second)
		r.start(14, "pay.example.com", "/v1/charges")
		time.Sleep(100 * time.Millisecond)
		page = r.serve(httptest.NewRequest(http.MethodGet, "/", nil))
	})
	return page
}

// frames shows the page at a desktop's width and a phone's, and writes down how the browser has laid each out.
const frames = `<!doctype html><link rel="icon" href="data:,">
<iframe src="/status" width="1280" height="2000"></iframe><iframe src="/status" width="360" height="2000"></iframe><pre></pre>
<script>
onload = () => document.querySelector("pre").textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(frame => {
	const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)], box = e => e.getBoundingClientRect()
	return {
		text: page.body.innerText,
		tags: [...new Set(all("*").map(e => e.localName))],
		overflowing: all("body *").filter(e => box(e).right > page.documentElement.clientWidth || e.scrollWidth > e.clientWidth + 1 && e.clientWidth > 0).map(e => e.outerHTML),
		barsBeside: all("section").map(s => box(s.lastElementChild).top < box(s.firstElementChild).bottom),
		barWidths: all("progress").map(e => box(e).width),
		barsLeft: all("progress").map(e => e.position),
		colours: [...new Set(all(".state strong").map(e => getComputedStyle(e).color))],
	}
}))
</script>`

// serve serves a recorded page at /status on loopback. It returns the server's URL, and a func for the paths that were asked for.
func serve(t *testing.T, page *httptest.ResponseRecorder) (url string, asked func() []string) {
	t.Helper()
	var mu sync.Mutex
	var paths []string
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		paths = append(paths, r.URL.Path)
		if r.URL.Path != "/status" {
			fmt.Fprint(w, frames)
			return
		}
		maps.Copy(w.Header(), page.Header())
		fmt.Fprint(w, page.Body.String())
	}))
	t.Cleanup(server.Close)
	return server.URL, func() []string {
		mu.Lock()
		defer mu.Unlock()
		return paths
	}
}

func TestChromiumLaysThePageOutForADesktopAndAPhone(t *testing.T) {
	const markup = `<img src=x onerror="alert(1)"><script>alert(2)<script>`
	url, asked := serve(t, busyAfternoon(t, markup, strings.Repeat("long", 50)+".example.com"))
	written := regexp.MustCompile(`(?s)<pre>(.*)</pre>`).FindStringSubmatch(testserver.Chromium(t, "--dump-dom", url))
	require.NotNil(t, written)
	var layouts [2]struct {
		Text                       string
		Tags, Overflowing, Colours []string
		BarsBeside                 []bool
		BarWidths, BarsLeft        []float64
	}
	require.NoError(t, json.Unmarshal([]byte(html.UnescapeString(written[1])), &layouts))

	assert.Equal(t, []string{"/", "/status", "/status"}, asked(), "the page needs no asset")
	for i, isPhone := range []bool{false, true} {
		layout := layouts[i]
		assert.Regexp(t, `(?s)sms.example.com.*Held by manual pause.*Call Resume.*1,260 of 2,000 left`+
			`.*pay.example.com.*Held by Route.Limit.*Waiting\s+18\b`+
			`.*llm.example.com.*Nearly spent.*7,260 of 50,000 left · resets in 9 d 9 h`+
			`.*code.example.com.*learned quota.*360 of 500 left`, layout.Text)
		assert.Contains(t, layout.Text, markup, "it stays text")
		assert.NotContains(t, layout.Tags, "img")
		assert.NotContains(t, layout.Tags, "script")
		assert.Empty(t, layout.Overflowing)
		assert.Len(t, layout.Colours, 4, "each state has its own, so the style has passed the page's security policy")
		assert.NotContains(t, layout.BarsBeside, isPhone)
		require.Len(t, layout.BarWidths, 8)
		assert.Greater(t, slices.Min(layout.BarWidths), 280.0)
		assert.InDelta(t, 0.63, layout.BarsLeft[0], 0.001)
	}
}

// Look at the result: Chromium now and then leaves the foot of the picture blank.
func TestDrawThePicture(t *testing.T) {
	if *picture == "" {
		t.Skip("it runs with -picture")
	}
	path, err := filepath.Abs(*picture)
	require.NoError(t, err)
	url, _ := serve(t, busyAfternoon(t))
	testserver.Chromium(t, "--screenshot="+path, "--window-size="+*pictureSize, "--hide-scrollbars", url+"/status")
	assert.FileExists(t, path)
}
