// Package configfile reads a [transport.Config] from a YAML file, so that hosts
// can be tuned without a rebuild:
//
//	hosts:
//	  api.stripe.com:
//	    preset: stripe
//	    max_wait: 2s
//	    routes:
//	      POST /v1/refunds: {limit: 5/s}
//	  search.example.com:
//	    limit: [token 10/s burst 50, window 1000/h]
//	  "*":
//	    limit: leaky 25/s
//
// Keys are the fields of Config, Host and Route in snake case, and limits are
// written as for throttle.Limit.UnmarshalText. docs/config.md lists them all.
// A file that loads today will load, with the same meaning, in later releases.
//
// The file is strict, so that a typo never means "no limit": an unknown or
// repeated key, a blank value, a zero and a duration with no unit are errors.
package configfile

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sort"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/transport"
)

// Load reads the file at path, which may be 1 MiB at most. An error in the file
// is reported as "path:line: cause", and that includes whatever [transport.New]
// would reject.
//
// The program adds what is not plain data, such as Base and OnEvent, to the result.
// If the file has a daily or monthly cap, it must add a Store.
func Load(path string) (transport.Config, error) {
	f, err := os.Open(path)
	if err != nil {
		return transport.Config{}, err
	}
	defer func() { _ = f.Close() }()
	data, err := io.ReadAll(io.LimitReader(f, maxFile+1))
	if err != nil {
		return transport.Config{}, err
	}
	if len(data) > maxFile {
		return transport.Config{}, fmt.Errorf("%s: the file is over 1 MiB", path)
	}
	cfg, err := load(data)
	if err != nil {
		return transport.Config{}, fmt.Errorf("%s:%w", path, err)
	}
	return cfg, nil
}

// load's errors start with a line number.
func load(data []byte) (transport.Config, error) {
	root, err := parse(data)
	if err != nil {
		return transport.Config{}, err
	}
	d := decoder{most: maxKeys}
	cfg, err := d.config(root)
	if err != nil {
		return cfg, err
	}
	if err := check(cfg); err != nil {
		return cfg, errorAt(culprit(root, d.keys, err), "%s", strings.TrimPrefix(err.Error(), "sluice: "))
	}
	return cfg, nil
}

// check leaves the rules to transport.New, so that they are written once.
func check(cfg transport.Config) error {
	cfg.Store = laterStore{}
	_, err := transport.New(cfg)
	return err
}

// A laterStore stands for the Store that the program adds. Its Spend is never called.
type laterStore struct{ throttle.Store }

func (laterStore) Policy() throttle.Policy { return throttle.Policy{} }

// culprit returns the key that causes fault, which is an error from check.
func culprit(root *yaml.Node, keys []*yaml.Node, fault error) *yaml.Node {
	return keys[sort.Search(len(keys)-1, func(i int) bool {
		d := decoder{most: i + 1}
		cfg, err := d.config(root)
		if errors.Is(err, errTooMany) {
			err = check(cfg)
		}
		return err != nil && err.Error() == fault.Error()
	})]
}

func errorAt(n *yaml.Node, format string, args ...any) error {
	return fmt.Errorf("%d: %w", n.Line, fmt.Errorf(format, args...))
}
