// Package classifier records which successes the presets' classifiers may object to. To ask a
// classifier takes an allocation and a search for hints, which most calls can then be spared.
//
// The record goes by the func itself. So it does not apply to a user's classifier, even one
// that replaces or wraps a preset's.
package classifier

import (
	"net/http"
	"reflect"
)

// declared is keyed by a func's code. It is written only while packages are initialised.
var declared = map[uintptr]func(*http.Request) bool{}

// Declare promises that classify, a top-level func, leaves the verdict on a success as it is unless
// mayObject reports true for its request. It must be called from an init func.
func Declare(classify any, mayObject func(*http.Request) bool) {
	declared[reflect.ValueOf(classify).Pointer()] = mayObject
}

// MayObject returns a func that reports whether classify has to see a request's success.
// classify may be a nil func.
func MayObject(classify any) func(*http.Request) bool {
	code := reflect.ValueOf(classify).Pointer()
	switch {
	case code == 0:
		return Never
	case declared[code] != nil:
		return declared[code]
	}
	return func(*http.Request) bool { return true }
}

// Never is for a classifier that objects only to errors.
func Never(*http.Request) bool { return false }
