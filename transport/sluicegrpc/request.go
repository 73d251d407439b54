package sluicegrpc

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
)

// A request is a gRPC call as package transport sees it. It is a bridge.Request.
type request struct {
	ctx     context.Context
	conn    *conn
	method  string // "/package.Service/Method"
	message any    // nil if the client streams

	// Most calls never need their HTTP form, and it costs more than all the rest of a call.
	http atomic.Pointer[http.Request]
}

// unreadBody shows that a call has a body, which a Host's funcs may read only through GetBody.
// Without one, a preset would take a stream that it cannot read to be free.
var unreadBody = io.NopCloser(io.MultiReader())

// HTTP returns the call as a POST. Its GetBody gives the message as JSON.
func (r *request) HTTP() *http.Request {
	if made := r.http.Load(); made != nil {
		return made
	}
	md, _ := metadata.FromOutgoingContext(r.ctx)
	req := http.Request{
		Method: http.MethodPost, URL: &url.URL{Scheme: scheme, Host: r.conn.host, Path: r.path()}, Host: r.conn.host,
		Proto: "HTTP/2.0", ProtoMajor: 2, Header: headerOf(md),
		Body: unreadBody, ContentLength: -1,
	}
	if _, ok := r.message.(proto.Message); ok {
		req.GetBody = r.messageAsJSON
	}
	r.http.Store(req.WithContext(r.ctx))
	return r.http.Load()
}

// path returns the method with its leading slash, which servers do not insist on.
func (r *request) path() string {
	if strings.HasPrefix(r.method, "/") {
		return r.method
	}
	return "/" + r.method
}

func (r *request) messageAsJSON() (io.ReadCloser, error) {
	text, err := protojson.MarshalOptions{UseProtoNames: true}.Marshal(r.message.(proto.Message))
	if err != nil {
		return nil, err
	}
	return io.NopCloser(bytes.NewReader(text)), nil
}

// Message returns the message in an encoding that is the same for equal messages.
func (r *request) Message(limit int) (encoded []byte, ok bool) {
	message, ok := r.message.(proto.Message)
	if !ok || proto.Size(message) > limit {
		return nil, false
	}
	encoded, err := proto.MarshalOptions{Deterministic: true}.Marshal(message)
	return encoded, err == nil
}

// IsIdempotent reports whether the method's descriptor has an idempotency_level.
func (r *request) IsIdempotent() bool {
	name := protoreflect.FullName(strings.Replace(r.path()[1:], "/", ".", 1))
	found, _ := protoregistry.GlobalFiles.FindDescriptorByName(name)
	method, ok := found.(protoreflect.MethodDescriptor)
	if !ok {
		return false
	}
	options, _ := method.Options().(*descriptorpb.MethodOptions)
	return options.GetIdempotencyLevel() != descriptorpb.MethodOptions_IDEMPOTENCY_UNKNOWN
}

// IsInHandler reports whether the call's context comes from a gRPC server.
func (r *request) IsInHandler() bool { return grpc.ServerTransportStreamFromContext(r.ctx) != nil }

// headerOf joins metadata into one header, with names as Header.Get looks for them.
func headerOf(mds ...metadata.MD) http.Header {
	h := http.Header{}
	for _, md := range mds {
		for name, values := range md {
			name = http.CanonicalHeaderKey(name)
			h[name] = append(h[name], values...)
		}
	}
	return h
}
