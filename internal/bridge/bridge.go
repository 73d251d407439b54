// Package bridge lets package sluicegrpc use a Transport's queues and rules. Through it
// package transport neither exports those nor compiles gRPC.
package bridge

import (
	"net/http"
	"time"

	"github.com/sluice/sluice/queue"
)

// Package transport sets these as it starts.
var (
	// Engine returns the engine of a *transport.Transport.
	Engine func(transport any) *queue.Engine
	// Judge returns the outcome of an attempt, under its host's settings.
	Judge func(Request, *queue.Policy, *queue.Route, *Answer) queue.Outcome
)

// A Request is a gRPC call, as the Request of a queue.Call.
type Request interface {
	// HTTP returns the call as routes and a Host's funcs see it. It is costly the first time.
	HTTP() *http.Request
	// IsIdempotent reports whether the method is marked as safe to repeat.
	IsIdempotent() bool
	// Message returns the call's one message, encoded. It returns false if there is none
	// to be seen, or it is over limit bytes.
	Message(limit int) (encoded []byte, ok bool)
	// IsInHandler reports whether a gRPC server's handler makes the call.
	IsInHandler() bool
}

// An Answer is what an attempt came to, as read by the rules of gRPC.
type Answer struct {
	Attempt  int         // from 1
	Err      error       // the status, or nil for a success
	Status   int         // the HTTP status that means the same
	Metadata http.Header // headers and trailers; nil if nothing came from the server

	Transient bool          // another attempt may do better
	Throttled bool          // the server asks for fewer calls
	Rejected  bool          // the server has provably done nothing
	Safe      bool          // the service config says that a call may be repeated after this answer
	After     time.Duration // the server's hint, or zero
}
