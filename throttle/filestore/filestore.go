// Package filestore keeps allowances and pauses in a file, so that cron jobs and
// command-line tools on one machine share them, and a restart forgets nothing.
//
//	store, err := filestore.Open("/var/lib/report/allowance")
//	...
//	t, err := transport.New(transport.Config{Store: store, Hosts: hosts})
//
// A call's charge is on disk before the call leaves. While the file cannot be read or written,
// limited calls are refused and the file is left as it was.
package filestore

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/gofrs/flock"

	"github.com/sluice/sluice/throttle"
)

// A Store is a [throttle.Store] in a file. It is safe for concurrent use, and
// holds nothing open between requests.
type Store struct {
	path string
	// busy queues this process's requests, which would otherwise poll for the lock.
	busy chan struct{}
}

// Open returns the Store at path, and creates the file if there is none. Its
// directory must exist, be writable and be on a local disk: path+".lock" and
// path+".tmp" are made there too.
//
// Open returns an error if the file is damaged, empty or from a newer release, since
// to ignore it would forget what was spent. To start afresh, delete the file.
func Open(path string) (*Store, error) {
	if path == "" {
		return nil, errors.New("filestore: the path is empty")
	}
	resolved, err := resolve(path)
	if err != nil {
		return nil, fmt.Errorf("filestore: %s: %w", path, err)
	}
	s := &Store{path: resolved, busy: make(chan struct{}, 1)}
	// Reject a directory or a device before locking, so that no lock file is left
	// beside it. Use Stat, since the file may be opened only under the lock: on Windows,
	// a reader makes another process's rename fail.
	info, err := os.Stat(s.path)
	if err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("filestore: %s: not a regular file", path)
	}
	ctx, cancel := context.WithTimeout(context.Background(), s.Policy().Timeout)
	defer cancel()
	if err := s.update(ctx, true, func(ledgers) {}); err != nil {
		return nil, err
	}
	return s, nil
}

// resolve returns the one name that every process has for a file, whatever its
// working directory. A link must be followed, or saving would replace it.
func resolve(path string) (string, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
		return path, nil
	}
	return filepath.EvalSymlinks(path)
}

// Policy implements [throttle.Store]. It is strict, and gives a busy disk ten seconds.
func (s *Store) Policy() throttle.Policy {
	return throttle.Policy{Timeout: 10 * time.Second, Strict: true}
}

// Spend implements [throttle.Store].
func (s *Store) Spend(ctx context.Context, req throttle.Request) (throttle.Reply, error) {
	return s.spend(ctx, req, time.Now)
}

func (s *Store) spend(ctx context.Context, req throttle.Request, clock func() time.Time) (throttle.Reply, error) {
	var reply throttle.Reply
	onlyReads := req.Member == "" && len(req.Calls) == 0
	err := s.update(ctx, !onlyReads, func(all ledgers) {
		now := clock()
		key := strings.ToValidUTF8(req.Key, "\uFFFD") // as JSON would have it
		ledger := all[key]
		reply = ledger.Apply(now, req)
		all[key] = ledger
		maps.DeleteFunc(all, func(_ string, l throttle.Ledger) bool { return !l.Expires().After(now) })
	})
	if err != nil {
		return throttle.Reply{}, err
	}
	return reply, nil
}

// update changes the file under its lock. Without save, the change is dropped.
func (s *Store) update(ctx context.Context, save bool, change func(ledgers)) (err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("filestore: %s: %w", s.path, err)
		}
	}()
	select {
	case s.busy <- struct{}{}:
		defer func() { <-s.busy }()
	case <-ctx.Done():
		return fmt.Errorf("waiting for the lock: %w", ctx.Err())
	}
	// The lock is a separate file, because each save replaces the data file. Its
	// permissions let any user who can use the directory take it.
	lock := flock.New(s.path+".lock", flock.SetPermissions(0o666))
	if _, err := lock.TryLockContext(ctx, time.Millisecond); err != nil {
		return lockError(ctx, err)
	}
	defer func() { err = errors.Join(err, lock.Unlock()) }()

	f, err := read(s.path)
	if err != nil {
		return err
	}
	change(f.ledgers)
	if !save {
		return nil
	}
	return f.write(s.path)
}

// lockError says why the lock was not taken. The lock file is made on demand, so only its
// directory can be missing.
func lockError(ctx context.Context, err error) error {
	switch {
	case errors.Is(err, ctx.Err()):
		return fmt.Errorf("waiting for the lock: %w", err)
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("its directory does not exist; create that, or correct the path: %w", err)
	}
	return fmt.Errorf("cannot use the lock file: %w", err)
}
