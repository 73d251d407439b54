package configfile

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/sluice/sluice/internal/human"
	"github.com/sluice/sluice/internal/meter"
	"github.com/sluice/sluice/queue"
	"github.com/sluice/sluice/throttle"
)

// In Go a zero means the default. In a file it could be read as "none at all", so it is an error.
var errZero = errors.New(`zero is not allowed; make it positive, or write "default"`)

// scalar reads one value from its text, whatever type YAML would give it.
func scalar[T any](to *T, parse func(string) (T, error)) setter {
	return func(e entry) (err error) {
		switch {
		case isBlank(e.value):
			return e.errorf("the value is blank; give one, or remove the key")
		case e.value.Kind != yaml.ScalarNode:
			return e.errorf("expected a single value")
		}
		*to, err = parse(strings.TrimSpace(e.value.Value))
		if err != nil {
			return e.errorf("%w", err)
		}
		return nil
	}
}

// limit reads one limit, or a list that all apply.
func limit(to *throttle.Limit) setter {
	return func(e entry) error {
		list := items(e.value)
		if len(list) == 0 {
			return e.errorf(`the list is empty; give a limit, or write "none"`)
		}
		limits := make([]throttle.Limit, len(list))
		for i, item := range list {
			member := entry{e.key, resolve(item)}
			if item != e.value {
				member.key = &yaml.Node{Value: e.key.Value, Line: item.Line}
			}
			if err := scalar(&limits[i], parseLimit)(member); err != nil {
				return err
			}
			if isNone(limits[i]) && len(list) > 1 {
				return member.errorf(`"none" cannot stand beside other limits; remove it`)
			}
		}
		*to = throttle.All(limits...)
		return nil
	}
}

func parseLimit(text string) (l throttle.Limit, err error) {
	if err := l.UnmarshalText([]byte(text)); err != nil {
		return l, errors.New(strings.TrimPrefix(err.Error(), "limit ")) // the key says so already
	}
	return l, nil
}

func isNone(l throttle.Limit) bool { return meter.Unbox(l).IsZero() }

// isDefault reports whether text asks for Sluice's default, in place of a preset's value.
func isDefault(text string) bool { return strings.EqualFold(text, "default") }

func count(to *int) setter { return scalar(to, parseCount) }

func parseCount(text string) (int, error) {
	n, rest, err := human.CutNumber(text)
	switch {
	case isDefault(text) || err != nil:
		return 0, err
	case n == nil || rest != "":
		return 0, fmt.Errorf("%.40q is not a positive whole number", text)
	case n.Sign() == 0:
		return 0, errZero
	}
	return human.Int(n)
}

func duration(to *time.Duration) setter { return scalar(to, parseDuration) }

func parseDuration(text string) (time.Duration, error) {
	d, rest, err := human.CutDuration(text)
	switch {
	case isDefault(text):
		return 0, nil
	case err != nil:
		return 0, err
	case rest != "":
		return 0, fmt.Errorf("%.40q is not a duration, such as 500ms or 2s", text)
	case d == 0:
		return 0, errZero
	}
	return d, nil
}

func parseMaxWait(text string) (time.Duration, error) {
	switch strings.ToLower(text) {
	case "no_wait", "no-wait", "no wait", "nowait":
		return queue.NoWait, nil
	case "forever":
		return queue.Forever, nil
	}
	d, err := parseDuration(text)
	if err != nil {
		return 0, fmt.Errorf(`%w; "no_wait" and "forever" work too`, err)
	}
	return d, nil
}

func boolean(to *bool) setter { return scalar(to, parseBool) }

func parseBool(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "true", "yes", "on":
		return true, nil
	case "false", "no", "off":
		return false, nil
	}
	return false, fmt.Errorf("%.40q is neither true nor false", text)
}

func parseMultiplier(text string) (float64, error) {
	f, err := strconv.ParseFloat(text, 64)
	if err != nil || f < 1 || math.IsNaN(f) || math.IsInf(f, 0) {
		return 0, fmt.Errorf("%.40q is not a number of 1 or more, such as 1.5", text)
	}
	return f, nil
}

// headerName matches a token of RFC 9110.
var headerName = regexp.MustCompile("^[-0-9A-Za-z!#$%&'*+.^_`|~]+$")

func parseHeader(text string) (string, error) {
	if !headerName.MatchString(text) {
		// The error does not quote the text, which may be a whole header with a credential.
		return "", errors.New(`expected only a header's name, such as "X-Account-Id"`)
	}
	return text, nil
}
