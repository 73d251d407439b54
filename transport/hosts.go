package transport

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/queue"
)

// A directory finds the settings for a host. It does not change.
type directory struct {
	names    map[string]*queue.Policy
	ports    map[[2]string]*queue.Policy // by name and port
	suffixes map[string]*queue.Policy    // by ".example.com"
	others   *queue.Policy
}

func newDirectory(hosts map[string]Host, hasStore bool) (*directory, error) {
	d := &directory{names: map[string]*queue.Policy{}, ports: map[[2]string]*queue.Policy{}, suffixes: map[string]*queue.Policy{}}
	if _, err := d.add("*", Host{}, hasStore); err != nil {
		return nil, err
	}
	d.others.Fallback = true
	seen := map[string]string{}
	for _, key := range slices.Sorted(maps.Keys(hosts)) {
		pattern, err := d.add(key, hosts[key], hasStore)
		if other, twice := seen[pattern]; err == nil && twice {
			err = fmt.Errorf("the key means the same as %q; keep one of them", other)
		}
		if err != nil {
			return nil, fmt.Errorf("sluice: host %q: %w", key, err)
		}
		seen[pattern] = key
	}
	return d, nil
}

// add stores the settings for a key of Config.Hosts, and returns the key's canonical form.
func (d *directory) add(key string, h Host, hasStore bool) (string, error) {
	name, port, err := parseKey(key)
	if err != nil {
		return "", err
	}
	p, err := newPolicy(h, hasStore)
	if err != nil {
		return "", err
	}
	p.Pattern, p.Wildcard = address(name, port), name[0] == '*'
	switch {
	case name == "*":
		d.others = p
	case p.Wildcard:
		d.suffixes[name[1:]] = p
	case port != "":
		d.ports[[2]string{name, port}] = p
	default:
		d.names[name] = p
	}
	return p.Pattern, nil
}

// named returns the policies that each serve one host.
func (d *directory) named() []*queue.Policy {
	return slices.AppendSeq(slices.Collect(maps.Values(d.names)), maps.Values(d.ports))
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
		err = errors.New("the port is not from 1 to 65535; fix it or leave it out")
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

// canonical returns the name and port that a destination leads to, and its address,
// which leaves out a default port.
func canonical(to queue.Destination) (name, port, addr string) {
	defaultPort := "443"
	if to.Scheme == "http" || to.Scheme == "ws" {
		defaultPort = "80"
	}
	if isPlainName(to.Host) {
		return to.Host, defaultPort, to.Host
	}
	name, port = splitHost(to.Host)
	rest, hasName := strings.CutPrefix(to.Host, name)
	switch {
	case port == "" || port == defaultPort:
		return name, defaultPort, name
	case hasName && rest[1:] == port: // it is canonical already, which saves an allocation
		return name, port, to.Host
	}
	return name, port, address(name, port)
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

// resolve returns the settings for a destination, and the name of its queues.
func (d *directory) resolve(to queue.Destination) (string, *queue.Policy) {
	name, port, addr := canonical(to)
	if len(d.ports) > 0 {
		if p := d.ports[[2]string{name, port}]; p != nil {
			return p.Pattern, p
		}
	}
	if p := d.names[name]; p != nil {
		return p.Pattern, p
	}
	for i := 1; len(d.suffixes) > 0 && i < len(name); i++ {
		if name[i] == '.' {
			if p := d.suffixes[name[i:]]; p != nil {
				return addr, p
			}
		}
	}
	return addr, d.others
}

// capNames returns the name under which a store counts the caps of the queues called
// name, and the other spellings under which it may once have. A default port is left
// out, unless the Config tells the host's ports apart. For any other port it returns the
// whole host, whose cap may have covered that port.
func (d *directory) capNames(name string) (stored string, former []string, whole string) {
	bare := name
	if host, port, err := net.SplitHostPort(name); err == nil {
		if port != "443" && port != "80" {
			return name, nil, host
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
			if mayHaveCap(other) {
				continue // that spelling's count belongs to another entry of Config.Hosts
			}
		}
		former = append(former, spelling)
	}
	return stored, slices.DeleteFunc(former, func(spelling string) bool { return spelling == stored }), ""
}

// partName returns the address of a request to a port that shares its host's queues,
// unless that is a default port.
func (d *directory) partName(request any) string {
	u := asHTTP(request).URL
	to := queue.Destination{Scheme: u.Scheme, Host: u.Host}
	_, port, addr := canonical(to)
	if port == "443" || port == "80" {
		return ""
	}
	if name, _ := d.resolve(to); name == addr {
		return ""
	}
	return addr
}

func mayHaveCap(p *queue.Policy) bool {
	hasCap := func(r *queue.Route) bool { return meter.Unbox(r.Limit).HasCap() }
	return p.KeyLimit != nil || meter.Unbox(p.Limit).HasCap() || meter.Unbox(p.Overall).HasCap() || slices.ContainsFunc(p.Routes, hasCap)
}
