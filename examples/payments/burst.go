package main

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"time"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/transport/transporttest"
)

const (
	charges  = 60
	searches = 40
)

// An outcome is how a call ended, as the progress line shows it.
type outcome string

const (
	succeeded outcome = "."
	refused   outcome = "r" // by Sluice, so certainly not charged
	gaveUp    outcome = "x" // still 429 after every retry
	unknown   outcome = "?" // perhaps charged: the caller must ask the provider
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

// A result is what the callers and the provider saw of one burst.
type result struct {
	name       string
	start      time.Time
	outcomes   map[outcome]int
	waits      []time.Duration // from each call to its outcome, shortest first
	arrivals   []transporttest.Arrival
	duplicates int
}

// burst starts every call at once, and prints a mark as each ends.
func burst(progress io.Writer, name string, client *http.Client, p *provider) result {
	r := result{name: name, start: time.Now(), outcomes: map[outcome]int{}}
	ended := make(chan outcome)
	for order := range charges {
		go func() {
			ended <- outcomeOf(client.PostForm("http://"+payHost+"/v1/charges", url.Values{"order": {strconv.Itoa(order)}}))
		}()
	}
	for range searches {
		go func() {
			ended <- outcomeOf(client.Get("http://" + searchHost + "/v1/search"))
		}()
	}

	fmt.Fprintf(progress, "%s\n  ", name)
	for i := range charges + searches {
		o := <-ended
		r.outcomes[o]++
		r.waits = append(r.waits, time.Since(r.start))
		if i > 0 && i%50 == 0 {
			fmt.Fprint(progress, "\n  ")
		}
		fmt.Fprint(progress, o)
	}
	fmt.Fprintln(progress)

	r.arrivals, r.duplicates = slices.Concat(p.pay.Arrivals(), p.search.Arrivals()), p.duplicateCharges()
	return r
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
