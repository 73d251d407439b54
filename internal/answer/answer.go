// Package answer tells a throttle from any other HTTP error, by the ways in which
// known providers say "slow down". table.go lists them.
//
// Only a documented field that is exactly a known code counts. An error that merely
// quotes a code must not get a call repeated that may have been acted on.
package answer

import (
	"net/http"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/header"
)

// A Kind is what an answer means for the calls that follow.
type Kind uint8

const (
	// Ordinary is an answer that says nothing of any limit.
	Ordinary Kind = iota
	// Throttled asks the client to slow down.
	Throttled
	// Locked is a clash on one object. The call may pass soon, and others are not concerned.
	Locked
	// Final is a limit that no wait will lift, such as spent credit.
	Final
)

// A Reading is what an answer says.
type Reading struct {
	Kind Kind
	// Rejected means that the provider has said that it did nothing with the call.
	Rejected bool
	// Wait is how long the provider asks the client to wait, or zero.
	Wait time.Duration
}

// Read returns what an error's status, headers and body say. To see the start of
// the body, decompressed, it calls peek once at most, and only if the status, type
// and length are those of a throttle. A status below 400 is always Ordinary.
func Read(resp *http.Response, now time.Time, peek func() []byte) Reading {
	var r Reading
	r.Wait, _ = header.RetryAfter(resp.Header, func() time.Time { return now })
	if resp.StatusCode < http.StatusBadRequest {
		return r
	}
	rule := rules[resp.StatusCode]
	m := &message{header: resp.Header}
	if rule.peek && mayHoldCode(resp) {
		m.parse(peek())
	}
	kind, proof := m.findSign(resp.StatusCode)
	r.Kind = kind
	r.Rejected = rule.throttled || proof && rule.codeIsProof

	// A wait in the body of what may be an ordinary 400 or 403 could be an echo.
	if r.Wait == 0 && (kind != Ordinary || !rule.codeIsProof) {
		r.Wait = m.wait(now)
	}
	// A provider that names a wait does not think that its limit is final.
	if kind == Ordinary && rule.throttled || r.Wait > 0 && (kind == Final || kind == Ordinary && rule.hintSlows) {
		r.Kind = Throttled
	}
	if rule.throttled && m.isExhausted(resp.Request) {
		return m.readExhausted(r)
	}
	return r
}

// findSign returns the kind of the first sign that m shows, and whether it is proof.
func (m *message) findSign(status int) (kind Kind, proof bool) {
	for i := range signs {
		s := &signs[i]
		if s.statuses != nil && !slices.Contains(s.statuses, status) {
			continue
		}
		values, matches := s.in(m), 0
		for _, v := range values {
			if slices.Contains(s.codes, v) {
				matches++
			}
		}
		if matches > 0 {
			// Beside another error, or GraphQL's data, some of the call may have run.
			return s.kind, s.proof && matches == len(values) && m.json["data"] == nil
		}
	}
	return Ordinary, false
}

// wait returns the longest wait that the body names.
func (m *message) wait(now time.Time) (longest time.Duration) {
	for _, in := range waits {
		for _, v := range in(m) {
			longest = max(longest, header.Wait(v, m.header, now))
		}
	}
	return longest
}
