package transport

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math/bits"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/sluice/sluice/internal/pattern"
	"github.com/sluice/sluice/queue"
)

// A router matches requests to routes with a ServeMux, and caches the matches,
// because the mux takes longer than all the rest of a call.
//
// The cache key is a request's shape: its method and path segments, where all segments
// that appear in no pattern count as the same. So /v1/charges/1 and /v1/charges/2 have
// one shape. Requests with the same shape always match the same route.
type router struct {
	mux     *http.ServeMux
	routes  []*queue.Route // the first is nil, for no match
	indexes map[string]int // into routes, by the mux's pattern
	words   vocabulary     // the methods and literal segments
	cache   [1 << cacheBits]atomic.Uint64
}

const (
	cacheBits = 9
	// An entry of the cache has an index into routes in its low routeBits, and a shape above.
	routeBits = 16

	// A shape is a number with one digit for the method and one for each segment. A word
	// that is in no pattern has the digit otherWord.
	otherWord = 1
	firstWord = 2
)

func newRouter(routes map[string]Route) (*router, error) {
	rt := &router{mux: http.NewServeMux(), routes: []*queue.Route{nil}, indexes: map[string]int{}}
	rt.words.add("", http.MethodHead) // a trailing slash counts, and GET matches HEAD too
	var respelt []string
	for _, written := range slices.Sorted(maps.Keys(routes)) {
		if pattern.HasPartialWildcard(written) {
			slog.Warn("sluice: a route is taken literally, since a wildcard must be a whole segment, as in /orders/{id}", "route", written)
		}
		err := checkPattern(written)
		if err == nil && pattern.ForMux(written) != written {
			respelt = append(respelt, written)
			err = register(http.NewServeMux(), pattern.ForMux(written))
		} else if err == nil {
			err = rt.add(written, routes[written])
		}
		if err != nil {
			return nil, fmt.Errorf("Routes[%q]: %w", written, err)
		}
	}
	// Taken literally these conflict with nothing, and a file that has loaded must always load.
	for _, written := range respelt {
		if err := rt.add(written, routes[written]); err != nil {
			slog.Warn("sluice: a route is ignored", "route", written, "error", err)
		}
	}
	return rt, nil
}

// checkPattern catches the patterns that ServeMux accepts, but that would not match what was meant.
func checkPattern(written string) error {
	method, _, _ := strings.Cut(written, "/")
	switch {
	case method != "" && strings.TrimRight(method, " \t") == method || len(strings.Fields(method)) > 1:
		return errors.New(`the path must start with a slash, with no host before it, as in "POST /v1/charges"`)
	case method != strings.ToUpper(method):
		return errors.New(`the method would never match; write it in capitals, as in "POST /v1/charges"`)
	case strings.Contains(written, "?"):
		return errors.New("a pattern cannot match a query; leave it out")
	case strings.TrimSpace(written) != written:
		return errors.New("the pattern starts or ends with a space; remove it")
	}
	return nil
}

// registeredAt matches the source positions in the mux's errors. They point into this
// file, so they would not help the user.
var registeredAt = regexp.MustCompile(` \(registered at .*?\)`)

func register(mux *http.ServeMux, spelling string) (err error) {
	defer func() {
		if p := recover(); p != nil { // the mux has no other way to report a bad pattern
			err = fmt.Errorf("%s; write a net/http ServeMux pattern that conflicts with no other",
				registeredAt.ReplaceAllString(fmt.Sprint(p), ""))
		}
	}()
	mux.Handle(spelling, http.NotFoundHandler())
	return nil
}

func (rt *router) add(written string, r Route) error {
	spelling := pattern.ForMux(written)
	if err := register(rt.mux, spelling); err != nil {
		return err
	}
	for word := range strings.SplitSeq(spelling, "/") {
		unescaped, _ := url.PathUnescape(word)
		rt.words.add(word, unescaped, strings.TrimSpace(word))
	}
	rt.indexes[spelling] = len(rt.routes)
	rt.routes = append(rt.routes, &queue.Route{Pattern: written, Limit: r.Limit, Cost: cmp.Or(r.Cost, 1), Billed: r.Billed})
	return nil
}

// A vocabulary numbers words from firstWord. It files them by their length and outer
// letters, since a map would hash the whole of every id in a path.
type vocabulary struct {
	slots [128][]numberedWord
	size  uint64
}

type numberedWord struct {
	text  string
	digit uint64
}

func (v *vocabulary) slot(word string) *[]numberedWord {
	n := len(word)
	if n > 0 {
		n += 37*int(word[0]) + 11*int(word[n-1]) // any odd factors spread them
	}
	return &v.slots[n%len(v.slots)]
}

func (v *vocabulary) add(words ...string) {
	for _, word := range words {
		if v.digit(word) == otherWord {
			slot := v.slot(word)
			*slot = append(*slot, numberedWord{word, firstWord + v.size})
			v.size++
		}
	}
}

func (v *vocabulary) digit(word string) uint64 {
	for _, known := range *v.slot(word) {
		if known.text == word {
			return known.digit
		}
	}
	return otherWord
}

func (rt *router) match(req *http.Request) *queue.Route {
	shape := rt.shapeOf(req)
	if shape == 0 {
		return rt.routes[rt.ask(req)]
	}
	const spread = 0x9e3779b97f4a7c15 // Fibonacci hashing
	cached := &rt.cache[shape*spread>>(64-cacheBits)]
	entry := cached.Load()
	if entry>>routeBits != shape {
		entry = shape<<routeBits + uint64(rt.ask(req))
		cached.Store(entry)
	}
	return rt.routes[entry%(1<<routeBits)]
}

// ask returns the index of the route that the mux picks.
func (rt *router) ask(req *http.Request) int {
	if req.Method == "" {
		req = &http.Request{Method: http.MethodGet, URL: req.URL}
	}
	_, spelling := rt.mux.Handler(req)
	return rt.indexes[spelling]
}

// shapeOf returns a request's shape. It returns 0 if the match cannot be cached, because
// the mux would clean the path first, or the path is too long.
func (rt *router) shapeOf(req *http.Request) uint64 {
	rest, rooted := strings.CutPrefix(req.URL.Path, "/")
	if !rooted || req.URL.RawPath != "" || req.Method == http.MethodConnect || len(rt.routes) > 1<<routeBits {
		return 0
	}
	base := firstWord + rt.words.size
	shape := rt.words.digit(cmp.Or(req.Method, http.MethodGet))
	for more := true; more; {
		word, end := rest, strings.IndexByte(rest, '/') // strings.Cut is slower, by way of strings.Index
		more = end >= 0
		if more {
			word, rest = rest[:end], rest[end+1:]
		}
		over, shifted := bits.Mul64(shape, base)
		shape = shifted + rt.words.digit(word)
		if word == "" && more || word == "." || word == ".." || over > 0 || max(shifted, shape) >= 1<<(64-routeBits) {
			return 0
		}
	}
	return shape
}
