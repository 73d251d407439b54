package transport

import (
	"net/http"
	"reflect"
)

// authorize does the work of a base that is an oauth2.Transport, and returns the
// transport under it. Through that wrapper, Sluice could not tell a failed token fetch
// from a lost request, nor a harmless replay from a harmful one. Any other base is
// returned as it is. After an error nothing has been sent, and req's body is closed.
func (s *sender) authorize(req *http.Request) (http.RoundTripper, *http.Request, error) {
	base := s.base
	if !s.isOAuth2 {
		return base, req, nil
	}
	wrapper := reflect.New(reflect.TypeOf(base).Elem()) // a copy, since other code may share the original
	wrapper.Elem().Set(reflect.ValueOf(base).Elem())
	field := wrapper.Elem().FieldByName("Base").Addr().Interface().(*http.RoundTripper)
	under := *field
	if under == nil {
		under = http.DefaultTransport
	}
	*field = mirror{}
	mirrored, err := wrapper.Interface().(http.RoundTripper).RoundTrip(req) //nolint:bodyclose // it has no body
	if err != nil {
		return nil, nil, err
	}
	return under, mirrored.Request, nil
}

// isOAuth2 goes by name, so that programs which do not use that package do not compile it.
func isOAuth2(base http.RoundTripper) bool {
	t := reflect.TypeOf(base)
	return t.String() == "*oauth2.Transport" && t.Elem().PkgPath() == "golang.org/x/oauth2"
}

// A mirror sends nothing, and answers with the request that it was given.
type mirror struct{}

func (mirror) RoundTrip(req *http.Request) (*http.Response, error) {
	return &http.Response{Request: req, Body: http.NoBody}, nil
}
