package filestore_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gofrs/flock"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/throttle/filestore"
)

// The file is unreadable for just as long as another holds the lock, so any read
// outside the lock fails Open.
func TestOpenReadsOnlyUnderTheLock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := tempPath(t)
		require.True(t, granted(t, open(t, path)))
		saved := contents(t, path)
		held := flock.New(path + ".lock")
		require.NoError(t, held.Lock())
		require.NoError(t, os.WriteFile(path, []byte("not a store"), 0o600))

		opened := make(chan error, 1)
		go func() {
			_, err := filestore.Open(path)
			opened <- err
		}()
		time.Sleep(10 * time.Millisecond)
		assert.Empty(t, opened, "Open returned while the lock was held")

		require.NoError(t, os.WriteFile(path, saved, 0o600))
		require.NoError(t, held.Unlock())
		assert.NoError(t, <-opened)
	})
}

func TestOpenSaysThatTheDirectoryIsMissing(t *testing.T) {
	_, err := filestore.Open(filepath.Join(t.TempDir(), "missing", "state"))
	require.ErrorIs(t, err, fs.ErrNotExist)
	require.ErrorContains(t, err, "its directory does not exist")
	assert.NotContains(t, err.Error(), "waiting")
}
