package transport

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"unicode"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/internal/sched"
)

// A directory is a checked Config. Only its shortcuts change.
type directory struct {
	settings sched.Settings
	names    map[string]*host
	ports    map[[2]string]*host // by name and port
	suffixes map[string]*host    // by ".example.com"
	others   *host

	shortcuts [64]atomic.Pointer[shortcut]
}

func newDirectory(cfg Config, stored bool) (*directory, error) {
	d := &directory{names: map[string]*host{}, ports: map[[2]string]*host{}, suffixes: map[string]*host{}}
	d.settings = sched.Settings{
		Total:     sched.Bounds{Limit: meter.Limit(cfg.Total.Limit), Capacity: cfg.Total.Capacity, MaxInFlight: cfg.Total.MaxInFlight},
		MaxQueues: cfg.MaxQueues,
		Resolve: func(p sched.Place) (string, *sched.Policy) {
			name, h := d.find(p)
			return name, &h.policy
		},
		CapNames: d.capNames,
	}
	if d.settings.Total.Limit.HasCap() {
		return nil, errors.New("sluice: Total.Limit: a Daily or Monthly cap needs the Store, but Total is per process; put the cap on a host")
	}
	if err := d.settings.Total.Validate(false); err != nil {
		return nil, fmt.Errorf("sluice: Total.%w", err)
	}
	if cfg.MaxQueues < 0 {
		return nil, fmt.Errorf("sluice: MaxQueues is %d; make it positive, or 0 for the default", cfg.MaxQueues)
	}

	seen := map[string]string{}
	for _, key := range slices.Sorted(maps.Keys(cfg.Hosts)) {
		pattern, err := d.add(key, cfg.Hosts[key], stored)
		if other, twice := seen[pattern]; err == nil && twice {
			err = fmt.Errorf("the key means the same as %q; keep one of them", other)
		}
		if err != nil {
			return nil, fmt.Errorf("sluice: host %q: %w", key, err)
		}
		seen[pattern] = key
	}
	if d.others == nil {
		d.others = &host{policy: sched.Policy{Pattern: "*", Wildcard: true}}
	}
	return d, nil
}

// add files a host under its key, and returns the key's canonical form.
func (d *directory) add(key string, cfg Host, stored bool) (string, error) {
	name, port, err := parseKey(key)
	if err != nil {
		return "", err
	}
	h, err := newHost(cfg, stored)
	if err != nil {
		return "", err
	}
	h.policy.Pattern, h.policy.Wildcard = address(name, port), name[0] == '*'
	switch {
	case name == "*":
		d.others = h
	case h.policy.Wildcard:
		d.suffixes[name[1:]] = h
	case port != "":
		d.ports[[2]string{name, port}] = h
	default:
		d.names[name] = h
	}
	return h.policy.Pattern, nil
}

// parseKey returns the canonical name and port of a key of Config.Hosts.
func parseKey(key string) (name, port string, err error) {
	if key == "*" {
		return key, "", nil
	}
	if ip, err := netip.ParseAddr(key); err == nil {
		return ip.String(), "", nil
	}
	if strings.ContainsAny(key, "/?#@") {
		return "", "", errors.New(`the key is not a host; leave out any scheme, user or path, as in "api.example.com", and put paths in Routes`)
	}
	name, port = splitHost(key)
	labels, wild := strings.CutPrefix(name, "*.")
	_, notIP := netip.ParseAddr(name)
	n, notPort := strconv.ParseUint(port, 10, 16)
	switch {
	case strings.Contains(labels, "*"):
		err = errors.New(`a wildcard must be the whole key or its first label, as in "*" or "*.example.com"`)
	case notIP != nil && slices.ContainsFunc(strings.Split(labels, "."), badLabel):
		err = errors.New(`the key is not a host name; write it like "api.example.com", "api.example.com:8443" or "*"`)
	case strings.HasSuffix(key, ":") || port != "" && (notPort != nil || n == 0):
		err = errors.New("the port is not from 1 to 65535; mend it or leave it out")
	case wild && port != "":
		err = errors.New("a wildcard takes no port; leave the port out, or name the host")
	}
	return name, port, err
}

func badLabel(label string) bool {
	return label == "" || strings.ContainsFunc(label, func(r rune) bool {
		return !unicode.In(r, unicode.Letter, unicode.Digit, unicode.Mark) && r != '-' && r != '_'
	})
}

// splitHost returns the canonical name and port in a URL's host. It allocates
// only for capital letters and IPv6.
func splitHost(hostport string) (name, port string) {
	u := url.URL{Host: hostport}
	name, port = strings.ToLower(strings.TrimSuffix(u.Hostname(), ".")), u.Port()
	if strings.Contains(name, ":") {
		if ip, err := netip.ParseAddr(name); err == nil {
			name = ip.String()
		}
	}
	for len(port) > 1 && port[0] == '0' {
		port = port[1:]
	}
	return name, port
}

func address(name, port string) string {
	if port == "" {
		return name
	}
	return net.JoinHostPort(name, port)
}

// placeOf returns where a URL leads. The Address leaves out a default port.
func placeOf(u *url.URL) sched.Place {
	usual := "443"
	if u.Scheme == "http" || u.Scheme == "ws" {
		usual = "80"
	}
	if isPlainName(u.Host) {
		return sched.Place{Name: u.Host, Address: u.Host, Port: usual}
	}
	name, port := splitHost(u.Host)
	p := sched.Place{Name: name, Address: u.Host, Port: cmp.Or(port, usual)}
	if rest, ok := strings.CutPrefix(u.Host, name); p.Port == usual {
		p.Address = name
	} else if !ok || rest[1:] != port {
		p.Address = address(name, port)
	}
	return p
}

// isPlainName reports whether a host is canonical already, and has no port.
func isPlainName(host string) bool {
	for i := range len(host) {
		if !plainBytes[host[i]] {
			return false
		}
	}
	return !strings.HasSuffix(host, ".")
}

var plainBytes = func() (set [256]bool) {
	for _, c := range []byte("abcdefghijklmnopqrstuvwxyz0123456789-.") {
		set[c] = true
	}
	return set
}()

// find returns the settings for a place, and the name of its queues.
func (d *directory) find(p sched.Place) (string, *host) {
	if len(d.ports) > 0 {
		if h := d.ports[[2]string{p.Name, p.Port}]; h != nil {
			return h.policy.Pattern, h
		}
	}
	if h := d.names[p.Name]; h != nil {
		return h.policy.Pattern, h
	}
	for i := 1; len(d.suffixes) > 0 && i < len(p.Name); i++ {
		if p.Name[i] == '.' {
			if h := d.suffixes[p.Name[i:]]; h != nil {
				return p.Address, h
			}
		}
	}
	return p.Address, d.others
}

// capNames returns the name under which a store counts the caps of the queues called
// name, and the other spellings under which it may once have. A default port is left
// out, unless the Config tells the host's ports apart.
func (d *directory) capNames(name string) (stored string, former []string) {
	bare := name
	if host, port, err := net.SplitHostPort(name); err == nil {
		if port != "443" && port != "80" {
			return name, nil
		}
		bare = host
	}
	stored = bare
	for _, port := range []string{"", "443", "80"} {
		spelling, other := address(bare, port), d.ports[[2]string{bare, port}]
		if port == "" {
			other = d.names[bare]
		}
		if other != nil && spelling != name {
			stored = name
			if other.policy.HasCap() || other.KeyLimit != nil {
				continue // what is counted there is the other host's
			}
		}
		former = append(former, spelling)
	}
	return stored, slices.DeleteFunc(former, func(spelling string) bool { return spelling == stored })
}
