package configfile_test

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"net/http"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/configfile"
	"github.com/sluice/sluice/transport/preset"
)

const fullPath = "testdata/full.yaml"

func read(tb testing.TB, path string) string {
	tb.Helper()
	data, err := os.ReadFile(path)
	require.NoError(tb, err)
	return string(data)
}

func load(t *testing.T, text string) (transport.Config, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "sluice.yaml")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return configfile.Load(path)
}

// host loads the settings of one host.
func host(t *testing.T, settings string) transport.Host {
	t.Helper()
	cfg, err := load(t, "hosts:\n  a.example: {"+settings+"}")
	require.NoError(t, err)
	return cfg.Hosts["a.example"]
}

func utf16LE(text string) string {
	var data []byte
	for _, u := range utf16.Encode([]rune("\ufeff" + text)) {
		data = append(data, byte(u), byte(u>>8))
	}
	return string(data)
}

func TestFullFileMeansWhatItAlwaysHas(t *testing.T) {
	text := read(t, fullPath)
	windows := strings.ReplaceAll(text, "\n", "\r\n")
	for name, text := range map[string]string{
		"as it is": text, "from Notepad": "\ufeff" + windows, "from PowerShell": utf16LE(windows), "between marks": "---\n" + text + "---\n",
	} {
		t.Run(name, func(t *testing.T) {
			cfg, err := load(t, text)
			require.NoError(t, err)
			assertFull(t, cfg)
		})
	}
}

func assertFull(t *testing.T, cfg transport.Config) {
	t.Helper()
	pay := cfg.Hosts["pay.example.com"]
	assert.Equal(t, "gold", pay.Key(&http.Request{Header: http.Header{"X-Account": {"gold"}}}))
	assert.Equal(t, throttle.Leaky(100, time.Second), pay.KeyLimit("gold"))
	assert.Equal(t, throttle.All(throttle.Window(600, time.Minute), throttle.Monthly(5000, time.UTC).Of("cents")), pay.KeyLimit("007"))
	assert.Zero(t, pay.KeyLimit("gold plated"))
	assertWaits(t, pay, time.Second, 3*time.Second, 5*time.Second, 5*time.Second)

	pay.Key, pay.KeyLimit, pay.Backoff = nil, nil, nil
	cfg.Hosts["pay.example.com"] = pay
	assert.Equal(t, transport.Config{
		MaxQueues: 5000,
		Total:     transport.Total{Limit: throttle.Leaky(500, time.Second), Capacity: 20_000, MaxInFlight: 200},
		Hosts: map[string]transport.Host{
			"pay.example.com": {
				Overall:  throttle.All(throttle.InFlight(100), throttle.Leaky(50, time.Second)),
				Limit:    throttle.All(throttle.Token(10, time.Second, 50), throttle.Window(1000, time.Hour)),
				Capacity: 50, MaxInFlight: 8, MaxWait: 2 * time.Second, MaxPause: 5 * time.Minute, NoLearning: true,
				Billed: true, IdempotencyHeader: "Request-Id", MaxAttempts: 3, AttemptTimeout: 90 * time.Second,
				Routes: map[string]transport.Route{
					"POST /v1/refunds/{id}": {Limit: throttle.Leaky(5, time.Second), Cost: 2, Billed: true},
				},
			},
			"search.example.com:8443": {Limit: throttle.Leaky(100, 10*time.Second), MaxWait: queue.NoWait},
			"*.batch.example.com":     {Limit: throttle.Leaky(100, 10*time.Second), MaxWait: queue.Forever},
			"free.example.com":        {},
			"*":                       {},
		},
	}, cfg)
}

// assertWaits checks a backoff, to which jitter may add half.
func assertWaits(t *testing.T, h transport.Host, waits ...time.Duration) {
	t.Helper()
	schedule := h.Backoff()
	for _, want := range waits {
		got := schedule.NextBackOff()
		assert.GreaterOrEqual(t, got, want)
		assert.LessOrEqual(t, got-want, want/2)
	}
}

func TestBackoffKeepsTheDefaultsThatItDoesNotName(t *testing.T) {
	assertWaits(t, host(t, "backoff: {max: 600ms}"), 250*time.Millisecond, 500*time.Millisecond, 600*time.Millisecond)
	assertWaits(t, host(t, "backoff: {max: 1ns}"), 1, 1)
	assertWaits(t, host(t, "backoff: {initial: 20s}"), 20*time.Second, 30*time.Second)
	assertWaits(t, host(t, "backoff: {initial: 1m}"), time.Minute, time.Minute)
	assertWaits(t, host(t, "backoff: {initial: 2562047h}"), 2562047*time.Hour, 2562047*time.Hour)
}

// A new field that is plain data needs a key, a line in the full file, and a row in the manual.
func TestFileCanSetEveryPlainField(t *testing.T) {
	cfg, err := configfile.Load(fullPath)
	require.NoError(t, err)
	manual := read(t, "../../docs/config.md")
	pay := cfg.Hosts["pay.example.com"]
	for _, settings := range []any{cfg, cfg.Total, pay, pay.Routes["POST /v1/refunds/{id}"]} {
		for field, value := range reflect.ValueOf(settings).Fields() {
			if kind := value.Kind(); kind != reflect.Func && kind != reflect.Interface {
				assert.False(t, value.IsZero(), "%s does not set %T.%s", fullPath, settings, field.Name)
				key := strings.ToLower(regexp.MustCompile(`\B[A-Z]`).ReplaceAllString(field.Name, "_$0"))
				assert.Contains(t, manual, "| `"+key+"` |")
			}
		}
	}
}

func TestFileCanNameEveryPreset(t *testing.T) {
	paths, err := filepath.Glob("../preset/*.go")
	require.NoError(t, err)
	manual, found := read(t, "../../docs/config.md"), 0
	for _, path := range paths {
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.SkipObjectResolution)
		require.NoError(t, err)
		for _, decl := range file.Decls {
			f, ok := decl.(*ast.FuncDecl)
			if !ok || !f.Name.IsExported() || f.Recv != nil || f.Type.Params.NumFields() > 0 || f.Type.Results.NumFields() != 1 {
				continue
			}
			name := strings.ToLower(strings.Replace(f.Name.Name, "Sandbox", "_sandbox", 1))
			assert.NotZero(t, host(t, "preset: "+name), name)
			assert.Contains(t, manual, "`"+name+"`")
			found++
		}
	}
	assert.GreaterOrEqual(t, found, 11)
}

func TestFilesInTheManualLoad(t *testing.T) {
	blocks := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllStringSubmatch(read(t, "../../docs/config.md"), -1)
	require.NotEmpty(t, blocks)
	for _, block := range blocks {
		_, err := load(t, block[1])
		assert.NoError(t, err, block[1])
	}
}

func TestOtherKeysAmendAPreset(t *testing.T) {
	want := preset.Stripe()
	got := host(t, `capacity: 50, max_in_flight: default, preset: Stripe, key_limits: {acme: 3/s},
    routes: {POST /v1/refunds: {cost: 2}, POST /v1/payouts: {limit: none}, GET /v9/new: {limit: 1/s}}`)

	assert.Equal(t, want.Limit, got.Limit)
	assert.NotNil(t, got.Classify)
	assert.Equal(t, 50, got.Capacity)
	assert.Zero(t, got.MaxInFlight)
	assert.Equal(t, throttle.Leaky(3, time.Second), got.KeyLimit("acme"))
	assert.Equal(t, throttle.Leaky(1000, time.Second), got.KeyLimit("meter-events"))
	want.Routes["POST /v1/refunds"] = transport.Route{Limit: throttle.Leaky(25, time.Second), Cost: 2}
	want.Routes["POST /v1/payouts"] = transport.Route{}
	want.Routes["GET /v9/new"] = transport.Route{Limit: throttle.Leaky(1, time.Second)}
	assert.Equal(t, want.Routes, got.Routes)
}

func TestKeyLimitsMatchTheKeysThatTheHostMakes(t *testing.T) {
	req, err := http.NewRequest(http.MethodPost, "https://a.example/v1/responses", strings.NewReader(`{"model": "big"}`))
	require.NoError(t, err)
	req.Header.Set("Authorization", "Bearer big")
	for _, settings := range []string{
		"preset: openai, key_limits: {big: 3/s}",
		"key_header: authorization, key_limits: {Bearer big: 3/s}",
		"preset: openai, key_limits: {Bearer big: 3/s, Bearer: 9/s}, key_header: Authorization",
	} {
		h := host(t, settings)
		assert.Equal(t, throttle.Leaky(3, time.Second), h.KeyLimit(h.Key(req)), settings)
	}
}

func TestCapLoadsButNeedsAStore(t *testing.T) {
	cfg, err := load(t, "hosts: {a.example: {limit: daily 100 UTC}}")
	require.NoError(t, err)
	_, err = transport.New(cfg)
	assert.ErrorContains(t, err, "Config.Store")
}

// badFiles maps a file to its error. "@" stands for two lines that start a host.
var badFiles = map[string]string{
	"":                              "1: the file is empty",
	"# to do\n":                     "1: the file is empty",
	"hosts:\n":                      "1: hosts: nothing is under it",
	"hosts:\n  total: {limit: 5/s}": `2: total: it belongs beside "hosts"`,
	"@    billed: no\n    limit:\u00a05/s\n  b: {}": "4: not valid YAML: could not find expected ':'; replace the file's no-break spaces",
	"- hosts":                              "1: the file: expected settings",
	"hosts: {}\n---\nhosts: {}":            "3: this starts a second document",
	"\nhost: {}":                           `2: unknown key "host"; the keys here are hosts, max_queues, total`,
	"hosts:\n  a.example:\n  limit: 5/s":   "2: a.example: nothing is under it",
	"hosts:\n  a.example: 5/s":             "2: a.example: expected settings",
	"hosts:\n  [a, b]: {}":                 "2: a key must be plain text",
	"hosts:\n  a: {}\n  b: {}\n  a: {}":    "4: this key is on line 2 already",
	"hosts:\n  a: {}\n  *: {}":             "3: not valid YAML: did not find expected alphabetic or numeric character; put a wildcard in quotes",
	"hosts: &h\n  a:\n    <<: *h":          "3: the alias *h is inside its own anchor",
	"@    limt: 5/s":                       `3: unknown key "limt"; the keys here are attempt_timeout, backoff,`,
	"@    limit: 5/s\n    limit: 6/s":      "4: this key is on line 3 already",
	"@    limit:":                          "3: limit: the value is blank",
	"@    limit: ~":                        "3: limit: the value is blank",
	"@    limit: ' '":                      "3: limit: the value is blank",
	"@    limit: []":                       "3: limit: the list is empty",
	"@    limit: 0":                        `3: limit: "0": zero would let nothing through`,
	"@    limit: {rate: 5}":                "3: limit: expected a single value",
	"@    limit: [5/s, none]":              `3: limit: "none" cannot stand beside`,
	"@    limit: [1,500/h]":                `3: limit: "1": at the end, expected a period`,
	"@    limit:\n    - 5/s\n    - 9/10":   `5: limit: "9/10": the duration has no unit`,
	"@    limit: !env RATE":                "3: the tag !env has no meaning here",
	"@    limit: *fast\n    billed: no":    "3: not valid YAML: unknown anchor 'fast'",
	"@    billed: no\n\tlimit: 5/s\n":      "4: not valid YAML: found a tab character that violates indentation; indent with spaces",
	"@    billed: no\n   limit: 5/s\n\n":   "4: not valid YAML",
	"@    billed: no # caf\xe9\n  b: {}":   "3: not valid YAML: invalid trailing UTF-8 octet; save the file as UTF-8",
	"@    max_wait: 2":                     "3: max_wait: the duration has no unit",
	"@    max_wait: 0s":                    `3: max_wait: zero is not allowed; make it positive, or write "default"; "no_wait"`,
	"@    max_wait: -1ns":                  "3: max_wait: expected a positive duration",
	"@    max_pause: 1m30":                 "3: max_pause: the duration has no unit",
	"@    max_pause: 2s or so":             `3: max_pause: "2s or so" is not a duration`,
	"@    capacity: 0":                     "3: capacity: zero is not allowed",
	"@    capacity: -1":                    `3: capacity: "-1" is not a positive whole number`,
	"@    capacity: 1.5":                   "3: capacity: the number must be whole",
	"@    capacity: 1.000":                 "3: capacity: the dot in 1.000 could mark thousands",
	"@    billed: maybe":                   `3: billed: "maybe" is neither true nor false`,
	"@    preset: stirpe":                  "3: preset: there is no such preset; use one of adyen, anthropic,",
	"@    <<: 5":                           "3: <<: expected settings",
	"@    backoff: {initial: 2s, max: 1s}": "3: backoff: max is less than initial",
	"@    backoff: {multiplier: NaN}":      `3: multiplier: "NaN" is not a number of 1 or more`,
	"@    key_header: 'Key: SECRET'":       "3: key_header: expected only a header's name",
	"@    key_limits:\n      SECRET: 5":    `4: key_limits: "5": at the end, expected a period`,
	"@    key_limits: {SECRET: none}":      "3: key_limits: a key cannot be exempt",

	"@    routes:\n      GET /a: {}\n      GET  /a: {}":   "5: GET  /a: this route is on line 4 already",
	utf16LE("hosts:\r\n  a: {}\r\n  b: ]\r\n  c: {}\r\n"): "3: not valid YAML",

	// These are found by transport.New.
	"@    billed: no\n  https://b.example: {}\n  c: {}":                                     `4: host "https://b.example": the key is not a host`,
	"@    billed: no\n  A.Example.: {}\n  c: {}":                                            `4: host "a.example": the key means the same as "A.Example."`,
	"@    routes:\n      GET /a: {}\n      post /b: {}\n      GET /c: {}":                   `5: host "a.example": Routes["post /b"]: the method would never match`,
	"@    routes:\n      GET /{a}: {}\n      GET /b/c: {}\n      GET /{d}: {}\n  b: {}":     `6: host "a.example": Routes["GET /{d}"]: pattern "GET /{d}" conflicts`,
	"@    limit: window 5/s\n    routes:\n      /a:\n        cost: 6\n        billed: true": `6: host "a.example": Routes["/a"]: Cost 6 could never pass`,
	"hosts:\n  z/: {}\n  b: {}\n  a/: {}\n  c: {}":                                          `4: host "a/"`,
	"total:\n  capacity: 1\n  limit: daily 5 UTC\nhosts: {}":                                "3: Total.Limit: a Daily or Monthly cap",
}

func withHost(text string) string { return strings.Replace(text, "@", "hosts:\n  a.example:\n", 1) }

func TestErrorsGiveFileLineAndCause(t *testing.T) {
	for text, want := range badFiles {
		cfg, err := load(t, withHost(text))
		if assert.ErrorContains(t, err, "sluice.yaml:"+want, "%q", text) {
			assert.NotContains(t, err.Error(), "SECRET")
		}
		assert.Zero(t, cfg)
	}
	_, err := configfile.Load(filepath.Join(t.TempDir(), "missing.yaml"))
	assert.ErrorIs(t, err, os.ErrNotExist)
}

func TestHugeFilesAreRefused(t *testing.T) {
	padded := "hosts: {}\n#" + strings.Repeat(" ", 1<<20-len("hosts: {}\n#"))
	_, err := load(t, padded)
	require.NoError(t, err)
	_, err = load(t, padded+" ")
	assert.ErrorContains(t, err, "over 1 MiB")

	// Written out, this is 2 to the power of 100 mappings.
	var doubling strings.Builder
	doubling.WriteString("hosts:\n  h0: &h0 {limit: 1/s}\n")
	for i := range 100 {
		fmt.Fprintf(&doubling, "  h%d: &h%[1]d {<<: [*h%d, *h%[2]d]}\n", i+1, i)
	}
	_, err = load(t, doubling.String())
	assert.ErrorContains(t, err, "aliases make the file too large")

	_, err = load(t, "hosts: {a: {limit: [&l "+strings.Repeat("1/s;", 2000)+"1/s"+strings.Repeat(", *l", 2000)+"]}}")
	assert.ErrorContains(t, err, "aliases make the file too large")
}

func FuzzLoad(f *testing.F) {
	f.Add(read(f, fullPath))
	for text := range badFiles {
		f.Add(withHost(text))
	}
	f.Fuzz(func(t *testing.T, text string) {
		if _, err := load(t, text); err != nil {
			assert.Regexp(t, `sluice\.yaml:[1-9]\d*: `, err.Error())
		}
	})
}
