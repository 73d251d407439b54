package main

import (
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport/transporttest"
)

const (
	charges  = 60
	searches = 40
)

// An outcome is how a call ended, as its caller saw it.
type outcome int

const (
	succeeded outcome = iota
	refused           // by Sluice, so certainly not charged
	gaveUp            // still 429 after every retry
	unknown           // perhaps charged: the caller must ask the provider
)

func outcomeOf(resp *http.Response, err error) outcome {
	if _, ok := errors.AsType[*queue.Error](err); ok {
		return refused
	}
	if err != nil {
		return unknown
	}
	defer resp.Body.Close()
	switch resp.StatusCode {
	case http.StatusOK:
		return succeeded
	case http.StatusTooManyRequests:
		return gaveUp
	}
	return unknown
}

// A fate is what became of an order in the provider's books, and is its mark in the report.
type fate string

const (
	chargedOnce  fate = "."
	chargedTwice fate = "2"
	turnedAway   fate = "r" // not charged, and refused by Sluice as it arrived
	lost         fate = "x" // not charged, after all its retries
)

func fateOf(o outcome, timesCharged int) fate {
	switch {
	case timesCharged > 1:
		return chargedTwice
	case timesCharged == 1:
		return chargedOnce
	case o == refused:
		return turnedAway
	}
	return lost
}

// A result is what the callers and the provider saw of one burst.
type result struct {
	start            time.Time
	took             time.Duration
	orders, searches []outcome
	fates            []fate // of the orders
	arrivals         []transporttest.Arrival
}

// burst starts every call at once, and waits for them all.
func burst(client *http.Client, p *provider) result {
	r := result{start: time.Now(), orders: make([]outcome, charges), searches: make([]outcome, searches)}
	var calls sync.WaitGroup
	for order := range charges {
		calls.Go(func() {
			r.orders[order] = outcomeOf(client.PostForm("http://"+payHost+"/v1/charges", url.Values{"order": {strconv.Itoa(order)}}))
		})
	}
	for i := range searches {
		calls.Go(func() { r.searches[i] = outcomeOf(client.Get("http://" + searchHost + "/v1/search")) })
	}
	calls.Wait()

	r.took = time.Since(r.start)
	r.arrivals = slices.Concat(p.pay.Arrivals(), p.search.Arrivals())
	for order, o := range r.orders {
		r.fates = append(r.fates, fateOf(o, p.timesCharged(strconv.Itoa(order))))
	}
	return r
}

func count[T comparable](all []T, want T) int {
	n := 0
	for _, v := range all {
		if v == want {
			n++
		}
	}
	return n
}

func (r result) throttled() int {
	n := 0
	for _, a := range r.arrivals {
		if a.Throttled {
			n++
		}
	}
	return n
}
