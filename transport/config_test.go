package transport_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

// rejected asserts that New and Update give one error, which has all the parts in it.
func rejected(t *testing.T, cfg transport.Config, parts ...string) {
	t.Helper()
	tr, err := transport.New(cfg)
	require.Error(t, err)
	assert.Nil(t, tr)
	for _, part := range parts {
		assert.ErrorContains(t, err, part)
	}
	assert.NotContains(t, err.Error(), ".go:")
	assert.EqualError(t, mustNew(t, transport.Config{}).Update(cfg), err.Error())
}

func TestBadSettingNamesHostFieldAndMend(t *testing.T) {
	for _, tc := range []struct {
		host        transport.Host
		field, mend string
	}{
		{transport.Host{Limit: throttle.Leaky(0, sec)}, "Limit", "at least 1"},
		{transport.Host{Limit: throttle.Window(-1, sec)}, "Limit", "at least 1"},
		{transport.Host{Limit: throttle.Leaky(1, 0)}, "period", "make it positive"},
		{transport.Host{Limit: throttle.Token(1, sec, 0)}, "burst", "at least 1"},
		{transport.Host{Limit: throttle.All(throttle.Leaky(1, sec), throttle.Window(1, -sec).Of("tokens"))}, "Window", "make it positive"},
		{transport.Host{Limit: throttle.Daily(1, time.UTC)}, "Limit", "set Config.Store"},
		{transport.Host{Limit: throttle.Monthly(1, nil)}, "location", "time.UTC"},
		{transport.Host{Capacity: -1}, "Capacity", "make it positive"},
		{transport.Host{MaxInFlight: -1}, "MaxInFlight", "make it positive"},
		{transport.Host{MaxWait: -sec}, "MaxWait", "queue.NoWait"},
		{transport.Host{MaxPause: -1}, "MaxPause", "make it positive"},
		{transport.Host{MaxAttempts: -1}, "MaxAttempts", "1 for no retries"},
		{transport.Host{AttemptTimeout: -1}, "AttemptTimeout", "make it positive"},
		{transport.Host{IdempotencyHeader: "Request-Id: 1"}, "IdempotencyHeader", `like "Idempotency-Key"`},
	} {
		t.Run(tc.field, func(t *testing.T) { rejected(t, only(tc.host), `host "api.test"`, tc.field, tc.mend) })
	}
}

func TestBadRouteNamesHostPatternAndMend(t *testing.T) {
	for _, tc := range []struct {
		pattern string
		route   transport.Route
		mend    string
	}{
		{pattern: "", mend: "ServeMux pattern"},
		{pattern: "POST", mend: "start with a slash"},
		{pattern: "v1/charges", mend: "start with a slash"},
		{pattern: "POST v1/charges", mend: "start with a slash"},
		{pattern: "POST api.test/v1", mend: "no host"},
		{pattern: "https://api.test/v1", mend: "no host"},
		{pattern: "post /v1", mend: "capitals"},
		{pattern: "GET,POST /v1", mend: "ServeMux pattern"},
		{pattern: "GET /v1 ", mend: "space"},
		{pattern: "/search?q=x", mend: "query"},
		{pattern: "/v1/{id", mend: "ServeMux pattern"},
		{pattern: "/v1/{name}", mend: "conflicts"},
		{pattern: "GET /a/../b", mend: "ServeMux pattern"},
		{pattern: "/v2", route: transport.Route{Cost: -1}, mend: "make it positive"},
		{pattern: "/v2", route: transport.Route{Cost: 6}, mend: "raise the burst"},
		{pattern: "/v2", route: transport.Route{Cost: 3, Limit: throttle.Window(2, sec)}, mend: "lower the cost"},
		{pattern: "/v2", route: transport.Route{Limit: throttle.Leaky(0, sec)}, mend: "at least 1"},
		{pattern: "/v2", route: transport.Route{Limit: throttle.Daily(1, time.UTC)}, mend: "set Config.Store"},
	} {
		t.Run(tc.pattern, func(t *testing.T) {
			h := transport.Host{Limit: throttle.Token(1, sec, 5), Routes: routes{"/v1/{id}": {}, tc.pattern: tc.route}}
			rejected(t, only(h), `host "api.test"`, fmt.Sprintf("Routes[%q]", tc.pattern), tc.mend)
		})
	}
}

func TestHostKeyThatCouldNeverMatchIsAnError(t *testing.T) {
	for mend, keys := range map[string][]string{
		"leave out any scheme": {"https://api.test", "api.test/", "api.test/v1", "me@api.test", "api.test?x", "10.0.0.0/8"},
		"write it like":        {"", " ", "api.test ", ".api.test", "api..test", "a.test,b.test", ":443", "api.test:https", "${HOST}", "[::1"},
		"its first label":      {"*api.test", "api.*.test", "api.*", "*.*.test", "**", "*.", "*:443"},
		"from 1 to 65535":      {"api.test:", "api.test:0", "api.test:65536"},
		"leave the port out":   {"*.api.test:443"},
	} {
		for _, key := range keys {
			t.Run(key, func(t *testing.T) {
				rejected(t, transport.Config{Hosts: hosts{key: {}}}, fmt.Sprintf("host %q", key), mend)
			})
		}
	}
	for _, pair := range [][2]string{{"api.test", "API.test."}, {"*.a.test", "*.A.test"}, {"::1", "[0::1]"}} {
		t.Run("twice "+pair[0], func(t *testing.T) {
			rejected(t, transport.Config{Hosts: hosts{pair[0]: {}, pair[1]: {}}}, pair[0], pair[1], "keep one")
		})
	}
}

func TestBadSettingOverAllHostsNamesFieldAndMend(t *testing.T) {
	rejected(t, transport.Config{MaxQueues: -1}, "MaxQueues", "make it positive")
	rejected(t, transport.Config{Total: transport.Total{Capacity: -1}}, "Total.Capacity", "make it positive")
	rejected(t, transport.Config{Total: transport.Total{MaxInFlight: -1}}, "Total.MaxInFlight", "make it positive")
	rejected(t, transport.Config{Total: transport.Total{Limit: throttle.Leaky(0, sec)}}, "Total.Limit", "at least 1")
	rejected(t, transport.Config{Total: transport.Total{Limit: throttle.Daily(1, time.UTC)}}, "Total.Limit", "put the cap on a host")
}
