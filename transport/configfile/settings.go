package configfile

import (
	"errors"
	"maps"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/sluice/sluice/internal/retry"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
	"github.com/sluice/sluice/transport/preset"
)

// maxKeys bounds the work of a load. A preset's routes count too.
const maxKeys = 100_000

var errTooMany = errors.New("the file has over 100,000 settings")

var presets = map[string]func() transport.Host{
	"adyen": preset.Adyen, "anthropic": preset.Anthropic, "github": preset.GitHub, "nginx": preset.Nginx,
	"openai": preset.OpenAI, "paypal": preset.PayPal, "shopify": preset.Shopify, "slack": preset.Slack,
	"square": preset.Square, "stripe": preset.Stripe, "stripe_sandbox": preset.StripeSandbox,
}

// A decoder turns a document into a Config. Even if it fails, the Config holds
// all that it has read. culprit relies on that to find the line of an error.
type decoder struct {
	most         int          // how many keys to read
	keys         []*yaml.Node // those read, in order
	presetRoutes int
}

// A setter reads an entry into some field.
type setter func(entry) error

func (d *decoder) config(root *yaml.Node) (cfg transport.Config, err error) {
	cfg.Hosts = map[string]transport.Host{}
	err = d.fields(map[string]setter{
		"max_queues": count(&cfg.MaxQueues),
		"total": d.fields(map[string]setter{
			"limit":         limit(&cfg.Total.Limit),
			"capacity":      count(&cfg.Total.Capacity),
			"max_in_flight": count(&cfg.Total.MaxInFlight),
		}),
		"hosts": d.each(func(e entry) (err error) {
			if e.key.Value == "total" { // or a misplaced total would be read as a host named "total"
				return e.errorf(`it belongs beside "hosts", not under it; for a host of that name write "total."`)
			}
			cfg.Hosts[e.key.Value], err = d.host(e)
			return err
		}),
	})(entry{&yaml.Node{Value: "the file", Line: root.Line}, root})
	return cfg, err
}

func (d *decoder) host(of entry) (h transport.Host, err error) {
	var keyHeader string
	keyLimits := map[string]throttle.Limit{}
	err = d.fields(map[string]setter{
		"preset":             d.preset(&h),
		"limit":              limit(&h.Limit),
		"capacity":           count(&h.Capacity),
		"max_in_flight":      count(&h.MaxInFlight),
		"max_wait":           scalar(&h.MaxWait, parseMaxWait),
		"max_pause":          duration(&h.MaxPause),
		"no_learning":        boolean(&h.NoLearning),
		"routes":             d.routes(&h),
		"key_header":         scalar(&keyHeader, parseHeader),
		"key_limits":         d.keyLimits(&h, keyLimits),
		"overall":            limit(&h.Overall),
		"billed":             boolean(&h.Billed),
		"idempotency_header": scalar(&h.IdempotencyHeader, parseHeader),
		"max_attempts":       count(&h.MaxAttempts),
		"attempt_timeout":    duration(&h.AttemptTimeout),
		"backoff":            d.backoff(&h),
	})(of)
	if keyHeader != "" {
		// The preset's KeyLimit knows only the preset's own keys, so it goes with them.
		h.Key, h.KeyLimit = transport.KeyByHeader(keyHeader), nil
		if len(keyLimits) > 0 {
			h.KeyLimit = func(key string) throttle.Limit { return keyLimits[key] }
		}
	}
	return h, err
}

func (d *decoder) preset(h *transport.Host) setter {
	return scalar(h, func(text string) (transport.Host, error) {
		build := presets[strings.NewReplacer("-", "_", " ", "_").Replace(strings.ToLower(text))]
		if build == nil {
			return transport.Host{}, errors.New("there is no such preset; use one of " + names(presets))
		}
		h := build()
		d.presetRoutes += len(h.Routes)
		if d.presetRoutes > maxKeys {
			return h, errTooMany
		}
		return h, nil
	})
}

// routes amends h's routes, field by field.
func (d *decoder) routes(h *transport.Host) setter {
	lines := map[string]int{}
	return d.each(func(e entry) error {
		if h.Routes == nil {
			h.Routes = map[string]transport.Route{}
		}
		pattern := strings.Join(strings.Fields(e.key.Value), " ")
		if line, twice := lines[pattern]; twice {
			return e.errorf("this route is on line %d already; keep one of them", line)
		}
		lines[pattern] = e.key.Line
		r := h.Routes[pattern]
		err := d.fields(map[string]setter{"limit": limit(&r.Limit), "cost": count(&r.Cost), "billed": boolean(&r.Billed)})(e)
		h.Routes[pattern] = r
		return err
	})
}

// keyLimits reads limits, and puts them ahead of those of h's preset.
func (d *decoder) keyLimits(h *transport.Host, limits map[string]throttle.Limit) setter {
	return func(of entry) error {
		err := d.each(func(e entry) error {
			// A key may be a credential, so errors do not name it.
			unnamed := entry{&yaml.Node{Value: of.key.Value, Line: e.key.Line}, e.value}
			var l throttle.Limit
			if err := limit(&l)(unnamed); err != nil {
				return err
			}
			if isNone(l) {
				return unnamed.errorf("a key cannot be exempt; give it a high limit, or leave it out to use the host's")
			}
			limits[e.key.Value] = l
			return nil
		})(of)
		own, other := func(key string) throttle.Limit { return limits[key] }, h.KeyLimit
		if h.Key != nil {
			own = preset.KeyLimits(limits)
		}
		h.KeyLimit = func(key string) throttle.Limit {
			if l := own(key); !isNone(l) || other == nil {
				return l
			}
			return other(key)
		}
		return err
	}
}

func (d *decoder) backoff(h *transport.Host) setter {
	return func(e entry) error {
		var s retry.Schedule
		err := d.fields(map[string]setter{
			"initial": duration(&s.Initial), "max": duration(&s.Max), "multiplier": scalar(&s.Multiplier, parseMultiplier),
		})(e)
		h.Backoff = s.New
		if err == nil && s.Max != 0 && s.Max < s.Initial {
			return e.errorf("max is less than initial; raise it")
		}
		return err
	}
}

// fields reads a mapping whose keys are fixed.
func (d *decoder) fields(setters map[string]setter) setter {
	return d.each(func(e entry) error {
		if set := setters[e.key.Value]; set != nil {
			return set(e)
		}
		return errorAt(e.key, "unknown key %.80q; the keys here are %s", e.key.Value, names(setters))
	})
}

// each reads every entry of a mapping.
func (d *decoder) each(set setter) setter {
	return func(of entry) error {
		all, err := entries(of)
		if err != nil {
			return err
		}
		// Other keys amend the preset, so it is read first, wherever it is written.
		if i := slices.IndexFunc(all, func(e entry) bool { return e.key.Value == "preset" }); i > 0 {
			all = slices.Concat(all[i:i+1], all[:i], all[i+1:])
		}
		for _, e := range all {
			if len(d.keys) == d.most {
				return errorAt(e.key, "%w", errTooMany)
			}
			d.keys = append(d.keys, e.key)
			if err := set(e); err != nil {
				return err
			}
		}
		return nil
	}
}

func names[V any](m map[string]V) string { return strings.Join(slices.Sorted(maps.Keys(m)), ", ") }
