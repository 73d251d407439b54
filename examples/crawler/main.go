// Crawler follows links over several sites at once, and is polite to each: a few
// pages a second, one at a time, and none while the site has asked for a rest.
// It needs no network and takes about three seconds.
//
//	go run ./examples/crawler
package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"log"
	"maps"
	"net/http"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

func main() {
	if err := run(os.Stdout, newWeb()); err != nil {
		log.Fatal(err)
	}
}

func run(out io.Writer, base http.RoundTripper) error {
	t, err := transport.New(transport.Config{
		Base: base,
		// A wildcard gives each host a queue of its own, and forgets it when idle.
		Hosts: map[string]transport.Host{"*": {
			Limit:          throttle.Leaky(5, time.Second),
			MaxInFlight:    1,
			MaxWait:        queue.Forever, // nobody is waiting for a page
			AttemptTimeout: 10 * time.Second,
			Classify:       restWholeSite,
		}},
		Total: transport.Total{MaxInFlight: 20}, // our own sockets and bandwidth
	})
	if err != nil {
		return err
	}
	c := &crawler{client: &http.Client{Transport: t}, log: log.New(out, "", 0), start: time.Now()}
	c.visit("https://" + sites[0] + "/0")
	c.pending.Wait()

	stats := t.Stats()
	for _, host := range slices.Sorted(maps.Keys(stats)) {
		c.log.Printf("%s: %d requests, %d throttled", host, stats[host].Sent, stats[host].Throttled)
	}
	return nil
}

// restWholeSite says that a throttle is about all of a site's pages. Left to itself, Sluice
// would try another page to find that out. With no routes, SlowRoute means the whole host.
func restWholeSite(_ *transport.Answer, v transport.Verdict) transport.Verdict {
	if v.Slow != transport.SlowNobody {
		v.Slow = transport.SlowRoute
	}
	return v
}

// A crawler has no workers and no frontier: each new link gets a goroutine, which
// waits in its host's queue. So a slow site does not delay the others.
type crawler struct {
	client  *http.Client
	log     *log.Logger
	start   time.Time
	seen    sync.Map
	pending sync.WaitGroup
}

func (c *crawler) visit(url string) {
	_, seen := c.seen.LoadOrStore(url, true)
	if seen {
		return
	}
	c.pending.Go(func() {
		if err := c.fetch(url); err != nil {
			c.log.Printf("skipped %s: %v", url, err)
			return
		}
		c.log.Printf("%.1fs %s", time.Since(c.start).Seconds(), url)
	})
}

// fetch visits the links on a page. A page has one link on each line.
func (c *crawler) fetch(url string) error {
	resp, err := c.client.Get(url)
	if err != nil {
		return err
	}
	defer resp.Body.Close() // which frees the host's one slot
	if resp.StatusCode != http.StatusOK {
		return errors.New(resp.Status)
	}
	links := bufio.NewScanner(io.LimitReader(resp.Body, 1<<20))
	for links.Scan() {
		c.visit(links.Text())
	}
	if err := links.Err(); err != nil {
		return fmt.Errorf("reading the page: %w", err)
	}
	return nil
}
