package answer

import (
	"net/http"
	"slices"
	"strings"
)

// This file reads gRPC's ResourceExhausted, which Connect and grpc-gateway send as
// a 429. A handler can return that code at any point of its work, and the frameworks
// themselves return it for a reply that is too large. So such a 429 alone proves nothing.

// sizeErrors are in the messages with which gRPC libraries turn down a large message.
var sizeErrors = []string{
	"larger than max", "message too large", // grpc-go
	"larger than configured max", "exceeds sendMaxBytes", "http.MaxBytesReader limit", // connect-go
	"gRPC message exceeds maximum size",                   // grpc-java
	"message exceeds the maximum configured message size", // grpc-dotnet
}

// IsAboutSize reports whether the message of a ResourceExhausted says that a request or a
// reply was too large. That is no throttle, and another attempt would fare no better.
func IsAboutSize(message string) bool {
	return slices.ContainsFunc(sizeErrors, func(words string) bool { return strings.Contains(message, words) })
}

var (
	detailTypes    = [...]field{inJSON("details.[].type"), inJSON("details.[].@type")}
	rejectionTypes = []string{"google.rpc.RetryInfo", "google.rpc.QuotaFailure"}
)

// isExhausted reports whether a 429 stands for a ResourceExhausted. If its JSON could not
// be read, it does whenever the request, which may be nil, was Connect's.
func (m *message) isExhausted(req *http.Request) bool {
	const grpcCode = 8.0
	if m.json == nil {
		return req != nil && req.Header.Get("Connect-Protocol-Version") != "" && strings.HasPrefix(m.header.Get("Content-Type"), "application/json")
	}
	_, hasDetails := m.json["details"].([]any)
	return m.json["code"] == "resource_exhausted" || m.json["code"] == grpcCode && hasDetails
}

// readExhausted returns what a ResourceExhausted says. It proves that the call was turned
// away if it names a wait, or has a detail that a limiter adds.
func (m *message) readExhausted(r Reading) Reading {
	text, _ := m.json["message"].(string)
	if IsAboutSize(text) {
		return Reading{Kind: Final}
	}
	r.Rejected = r.Wait > 0
	for _, in := range detailTypes {
		for _, name := range in(m) {
			r.Rejected = r.Rejected || slices.Contains(rejectionTypes, strings.TrimPrefix(name, "type.googleapis.com/"))
		}
	}
	return r
}
