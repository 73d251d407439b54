package main

import (
	"io"
	"net"
	"net/textproto"
	"strings"
	"sync"
	"time"
)

// A relay stands in for an SMTP server. After its fifteenth mail it is busy for
// most of a second.
type relay struct {
	mu        sync.Mutex
	delivered []string // recipients
	busyUntil time.Time
}

func (r *relay) dial() net.Conn {
	client, server := net.Pipe()
	go r.serve(server)
	return client
}

func (r *relay) serve(conn io.ReadWriteCloser) {
	defer conn.Close()
	text, to := textproto.NewConn(conn), ""
	for reply := "220 ready"; text.PrintfLine("%s", reply) == nil; {
		line, err := text.ReadLine()
		if err != nil {
			return
		}
		reply = "250 ok"
		if address, ok := strings.CutPrefix(line, "RCPT TO:"); ok {
			to = strings.Trim(address, "<>")
		} else if line == "DATA" {
			_ = text.PrintfLine("354 go on") // if this fails, so does the read
			if _, err := text.ReadDotBytes(); err != nil {
				return
			}
			reply = r.take(to)
		}
	}
}

func (r *relay) take(to string) (reply string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if time.Now().Before(r.busyUntil) {
		return "451 too much mail, try later"
	}
	r.delivered = append(r.delivered, to)
	if len(r.delivered) == 15 {
		r.busyUntil = time.Now().Add(800 * time.Millisecond)
	}
	return "250 queued"
}
