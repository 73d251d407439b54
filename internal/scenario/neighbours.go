package scenario

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"strings"
	"time"
)

// Neighbours are the situations in which the provider throttles some user,
// endpoint or resource, and the healthy calls are those beside it.
var Neighbours = []Kind{
	{"a user always gets a bare 429", []Scenario{
		blockedUsers(1, 50, 50, "POST /v1/messages"),
		blockedUsers(1, 5, 10, "GET /v1/me"),
		blockedUsers(10, 100, 100, "POST /v1/messages"),
	}},
	{"an endpoint asks for an hour's pause", []Scenario{
		rareReport("429", http.StatusTooManyRequests, 5, 5*time.Minute, same(request{role: doomed, target: "GET /report"})),
		rareReport("403", http.StatusForbidden, 5, 5*time.Minute, same(request{role: doomed, target: "GET /report"})),
		rareReport("429 for each new id", http.StatusTooManyRequests, 2, 30*time.Second, func(i int) request {
			return request{role: doomed, target: withID("POST /reports", i)}
		}),
	}},
	{"a resource asks for a long pause", []Scenario{
		renamedChannel("messages to another channel", func(int) string { return "POST /api/v10/channels/290926798999357250/messages" }),
		renamedChannel("messages to the same channel", func(int) string { return "POST " + busyChannel + "/messages" }),
		renamedChannel("other channels are renamed", func(i int) string { return fmt.Sprintf("PATCH /api/v10/channels/2909267989993572%02d", i) }),
	}},
	{"a key is spent", []Scenario{
		spentKey("bearer token, one call each", bearer, nil, 1),
		spentKey("X-Api-Key, both keep calling", inHeader("X-Api-Key"), nil, 60),
		spentKey("api_key in the query, with quota headers", inQuery("api_key"), gitHubHeaders, 60),
	}},
	{"an endpoint's small quota is spent", []Scenario{
		spentExport("orders show a large quota", gitHubHeaders, 0),
		spentExport("orders show none", nil, 0),
		spentExport("orders began first and show a large quota", gitHubHeaders, time.Minute),
		spentExport("orders began first and show none", nil, time.Minute),
	}},
	{"free calls share a prefix with counted ones", []Scenario{
		imagePulls("one image, layers in turn", []string{"alpine"}, false),
		imagePulls("several images, layers at once", []string{"alpine", "nginx", "redis", "golang", "postgres", "debian"}, true),
	}},
	{"the first endpoint's quota is spent", []Scenario{
		spentLogin("products show no quota", "", nil),
		spentLogin("products show their own", "", draft6Headers),
		spentLogin("both under one prefix", "/api", nil),
	}},
	{"a user's quota is spent", []Scenario{
		spentUser("session cookie", inCookie("JSESSIONID")),
		spentUser("key in the query", inQuery("key")),
		spentUser("X-Vault-Token", inHeader("X-Vault-Token")),
		spentUser("Xero-Tenant-Id under one bearer token", func(req *http.Request, c *call) {
			req.Header.Set("Authorization", "Bearer "+token("app", 0))
			inHeader("Xero-Tenant-Id")(req, c)
		}),
		spentUser("session cookie among values that change", cluttered(inCookie("session_id"))),
	}},
	{"a real limit is pressed", []Scenario{
		pressedLimit("by a user, bare 429s", limit{algorithm: bucket, size: 5, period: time.Second}, 10, byOneUser),
		pressedLimit("by a user, Retry-After", limit{algorithm: fixedWindow, size: 50, period: 20 * time.Second, hint: true}, 30, byOneUser),
		pressedLimit("by a user, quota headers", limit{algorithm: slidingWindow, size: 20, period: 10 * time.Second, headers: draft6Headers}, 10, byOneUser),
		pressedLimit("on an endpoint, bare 429s", limit{algorithm: bucket, size: 5, period: time.Second}, 10, func(i int) request {
			return request{role: doomed, target: withID("GET /v1/search", i), user: 1 + i%10}
		}),
		pressedLimit("on a resource, Retry-After", limit{algorithm: bucket, size: 2, period: time.Second, hint: true}, 5,
			same(request{role: doomed, target: "GET /v1/orders/7", user: 1})),
	}},
}

// blockedUsers has users take turns to call one URL for a minute. The first few always get a bare 429.
func blockedUsers(blocked, users, perSecond int, target string) Scenario {
	return Scenario{fmt.Sprintf("%d of %d users, %d calls a second", blocked, users, perSecond), func(r *run) {
		r.provide(only(usersBelow(blocked), bare429))
		r.steady(perSecond, time.Minute, func(i int) request {
			// Stepping by 7 spreads the blocked users through each round.
			req := request{target: target, user: (i + 1) * 7 % users}
			if req.user < blocked {
				req.role = doomed
			}
			return req
		})
	}}
}

// rareReport has steady calls for orders, and now and then one for a report, which is told to wait an hour.
func rareReport(name string, status, perSecond int, every time.Duration, report func(int) request) Scenario {
	return Scenario{fmt.Sprintf("%s every %v, %d calls a second", name, every, perSecond), func(r *run) {
		const span = 15 * time.Minute
		r.provide(only(isDoomed, refuse(status, time.Hour)))
		r.steady(perSecond, span, func(i int) request { return request{target: withID("GET /orders", i)} })
		r.stream(int(span/every), every, report)
	}}
}

const busyChannel = "/api/v10/channels/41771983423143937"

// renamedChannel has one rename that is told to wait 413 s, and then ten other calls.
func renamedChannel(name string, target func(i int) string) Scenario {
	return Scenario{name, func(r *run) {
		r.provide(only(isDoomed, r.ban(0, 413*time.Second)))
		r.start(request{role: doomed, target: "PATCH " + busyChannel})
		r.sleepUntil(time.Second)
		r.stream(10, time.Second, func(i int) request { return request{target: target(i)} })
	}}
}

// spentKey has two keys call one URL, n times each. Another program has spent the first key's minute.
func spentKey(name string, sign credential, published headers, n int) Scenario {
	return Scenario{name, func(r *run) {
		fresh := limit{algorithm: fixedWindow, size: 100, period: time.Minute, hint: true, headers: published}
		spent := fresh
		spent.spent = spent.size
		r.credential = sign
		r.provide(only(isDoomed, spent.rule()), only(func(c *call) bool { return !isDoomed(c) }, fresh.rule()))
		r.stream(n, time.Second, same(request{role: doomed, target: "GET /v1/forecast"}))
		r.sleepUntil(time.Second)
		r.stream(n, time.Second, same(request{target: "GET /v1/forecast", user: 1}))
	}}
}

// spend makes n calls in a row that use up a quota, and do not exceed it.
func (r *run) spend(n int, target string) {
	for range n {
		r.do(request{role: limited, target: target})
	}
}

// spentExport makes all 15 exports that a quarter of an hour allows. Orders come every 2 s, from lead before that.
func spentExport(name string, ordersShow headers, lead time.Duration) Scenario {
	return Scenario{name, func(r *run) {
		r.provide(
			only(under("GET /v1/export"), limit{algorithm: fixedWindow, size: 15, period: 15 * time.Minute, headers: gitHubHeaders}.rule()),
			only(under("GET /v1/orders"), limit{algorithm: fixedWindow, size: 900, period: 15 * time.Minute, headers: ordersShow}.rule()),
		)
		orders := func() { r.stream(450, 2*time.Second, same(request{target: "GET /v1/orders"})) }
		if lead > 0 {
			orders()
			r.sleepUntil(lead)
		}
		r.spend(15, "GET /v1/export")
		if lead == 0 {
			orders()
		}
	}}
}

// imagePulls makes the 12 pulls that are left. Each reads a manifest, which counts, and four layers, which do not.
func imagePulls(name string, images []string, atOnce bool) Scenario {
	return Scenario{name, func(r *run) {
		pulls := limit{algorithm: slidingWindow, size: 100, period: 6 * time.Hour, spent: 88, headers: dockerHeaders}
		r.provide(only(func(c *call) bool { return strings.Contains(c.target, "/manifests/") }, pulls.rule()))
		for pull := range 12 {
			image := "GET /v2/library/" + images[pull%len(images)]
			r.do(request{target: fmt.Sprintf("%s/manifests/3.%d", image, pull)})
			for layer := range 4 {
				r.start(request{target: fmt.Sprintf("%s/blobs/sha256:%x", image, sha256.Sum256([]byte{byte(pull), byte(layer)}))})
				if !atOnce {
					r.wait()
				}
			}
			r.wait()
		}
	}}
}

// spentLogin spends the quota of the only endpoint seen so far, and then calls another every second.
func spentLogin(name, prefix string, productsShow headers) Scenario {
	return Scenario{name, func(r *run) {
		login, products := "POST "+prefix+"/login", "GET "+prefix+"/products"
		r.provide(
			only(under(login), limit{algorithm: fixedWindow, size: 5, period: 15 * time.Minute, hint: true, headers: draft6Headers}.rule()),
			only(under(products), limit{algorithm: fixedWindow, size: 1000, period: 15 * time.Minute, hint: true, headers: productsShow}.rule()),
		)
		r.spend(5, login)
		r.stream(900, time.Second, same(request{target: products}))
	}}
}

// spentUser gives each of 20 users 100 calls an hour. The first spends its own, and the others then take turns.
func spentUser(name string, sign credential) Scenario {
	return Scenario{name, func(r *run) {
		r.credential = sign
		r.provide(limit{algorithm: fixedWindow, size: 100, period: time.Hour, per: perUser, hint: true, headers: gitHubHeaders}.rule())
		r.spend(100, "GET /v1/items")
		r.stream(900, time.Second, func(i int) request { return request{target: "GET /v1/items", user: 1 + i%19} })
	}}
}

func byOneUser(i int) request { return request{role: doomed, target: withID("GET /v1/orders", i)} }

// pressedLimit has a pool press on a limit that covers only its own calls. Ten users make 20 other calls a second.
func pressedLimit(name string, l limit, workers int, pressing func(int) request) Scenario {
	return Scenario{name, func(r *run) {
		r.provide(only(isDoomed, l.rule()))
		r.pool(workers, time.Minute, pressing)
		r.steady(20, time.Minute, func(i int) request { return request{target: withID("GET /v1/orders", i), user: 1 + i%10} })
	}}
}
