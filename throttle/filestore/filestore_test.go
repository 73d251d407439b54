package filestore_test

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/gofrs/flock"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sluice/sluice/internal/storetest"
	"github.com/sluice/sluice/throttle"
	"github.com/sluice/sluice/throttle/filestore"
)

func tempPath(t *testing.T) string {
	t.Helper()
	return filepath.Join(t.TempDir(), "allowance")
}

func open(t *testing.T, path string) *filestore.Store {
	t.Helper()
	store, err := filestore.Open(path)
	require.NoError(t, err)
	return store
}

func contents(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	return data
}

// oneAnHour asks for a call of which there is only one an hour. All its names are odd.
func oneAnHour(key string) throttle.Request {
	return throttle.Request{
		Key:    key + "\xff\n",
		Scopes: []throttle.Scope{{}, {Route: "/\xff", Limit: throttle.Window(1, time.Hour).Of("\xff")}},
		Calls:  []throttle.Call{{Scope: 1, Units: map[string]int64{"\xff": 1}}},
	}
}

func granted(t *testing.T, store *filestore.Store) bool {
	t.Helper()
	reply, err := store.Spend(t.Context(), oneAnHour("host"))
	require.NoError(t, err)
	return reply.Decisions[0].Granted
}

func TestConforms(t *testing.T) {
	storetest.Conform(t, 2, func(t *testing.T) storetest.Spend { return open(t, tempPath(t)).SpendAt })
}

func TestFormat(t *testing.T) {
	path := tempPath(t)
	storetest.WriteSample(t, open(t, path).SpendAt)
	storetest.Pinned(t, "testdata/current.golden", string(contents(t, path)))

	for _, name := range []string{"v1.golden", "current.golden"} {
		require.NoError(t, os.WriteFile(path, contents(t, "testdata/"+name), 0o600))
		storetest.ReadSample(t, open(t, path).SpendAt)
	}
}

func TestNoCutOrFlippedBitPassesUnnoticed(t *testing.T) {
	golden := contents(t, "testdata/v1.golden")
	path := tempPath(t)
	for i := 0; i < len(golden); i += 3 {
		flipped := bytes.Clone(golden)
		flipped[i] ^= 1 << (i % 5)
		for _, bad := range [][]byte{golden[:i], flipped} {
			require.NoError(t, os.WriteFile(path, bad, 0o600))
			_, err := filestore.Open(path)
			require.Error(t, err, "%q", bad)
		}
	}
}

func TestOpenNamesWhatIsWrongWithAPath(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.Symlink("nowhere", filepath.Join(dir, "dangling")))
	for path, want := range map[string]string{
		"":                                 "the path is empty",
		dir:                                "not a regular file",
		filepath.Join(dir, "missing", "f"): "no such file or directory",
		filepath.Join(dir, "dangling"):     "no such file or directory",
	} {
		_, err := filestore.Open(path)
		assert.ErrorContains(t, err, want)
		assert.ErrorContains(t, err, path)
		assert.NoFileExists(t, path+".lock")
	}
}

func TestEveryNameOfAFileIsOneAllowance(t *testing.T) {
	path, link := tempPath(t), tempPath(t)
	t.Chdir(filepath.Dir(path))
	relative := open(t, filepath.Base(path))
	t.Chdir(t.TempDir())
	require.NoError(t, os.Symlink(path, link))

	assert.True(t, granted(t, open(t, link)))
	assert.False(t, granted(t, relative))
	assert.False(t, granted(t, open(t, path)))
}

func TestSavingKeepsPermissionsAndClearsUpAfterACrash(t *testing.T) {
	path := tempPath(t)
	store := open(t, path)
	require.NoError(t, os.Chmod(path, 0o660))
	require.NoError(t, os.WriteFile(path+".tmp", []byte("half"), 0o400))

	assert.True(t, granted(t, store))
	info, err := os.Stat(path)
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o660), info.Mode().Perm())
	assert.NoFileExists(t, path+".tmp")
}

func TestKeysAtRestLeaveTheFile(t *testing.T) {
	path := tempPath(t)
	store := open(t, path)
	for i := range 5 {
		_, err := store.SpendAt(storetest.Sample.Add(time.Duration(i)*40*time.Minute), oneAnHour(fmt.Sprint("host", i)))
		require.NoError(t, err)
	}
	assert.Equal(t, 2, bytes.Count(contents(t, path), []byte(`"host`)))
}

func TestWaitForTheLockEndsWithTheContext(t *testing.T) {
	path := tempPath(t)
	store := open(t, path)
	held := flock.New(path + ".lock")
	require.NoError(t, held.Lock())

	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	_, err := store.Spend(ctx, oneAnHour("host"))
	assert.ErrorIs(t, err, context.DeadlineExceeded)

	require.NoError(t, held.Unlock())
	assert.True(t, granted(t, store))
}
