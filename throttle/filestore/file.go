package filestore

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"

	"github.com/sluice/sluice/throttle"
)

// The file is a header line, with the version and the CRC-32 of the rest, and
// then a JSON object of ledgers by key.
const (
	headerFormat = "sluice-filestore %d %08x\n"
	version      = 1
)

type ledgers map[string]throttle.Ledger

// A file is what was read from disk.
type file struct {
	ledgers ledgers
	body    []byte      // nil if there is no file yet
	info    fs.FileInfo // nil if there is no file yet
}

func read(path string) (*file, error) {
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return &file{ledgers: ledgers{}}, nil
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, errors.New("not a regular file")
	case info.Size() == 0:
		return nil, damaged("it is empty")
	}
	src, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer src.Close() //nolint:errcheck // It was only read.
	f := &file{ledgers: ledgers{}, info: info}
	return f, f.parse(bufio.NewReader(src))
}

func (f *file) parse(r *bufio.Reader) error {
	// The header comes first, so that a large file of another kind is never read.
	header, err := r.ReadSlice('\n')
	if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, bufio.ErrBufferFull) {
		return err
	}
	var v int
	var sum uint32
	_, err = fmt.Sscanf(string(header), headerFormat, &v, &sum)
	if v > version {
		return fmt.Errorf("the file has version %d, and this release reads only %d; upgrade Sluice", v, version)
	}
	if err != nil || v != version {
		return damaged("it does not start as a store does")
	}
	f.body, err = io.ReadAll(r)
	if err != nil {
		return err
	}
	if crc32.ChecksumIEEE(f.body) != sum || !bytes.HasPrefix(f.body, []byte("{")) {
		return damaged("its checksum does not match")
	}
	return json.Unmarshal(f.body, &f.ledgers)
}

func damaged(why string) error {
	return fmt.Errorf("the file is damaged: %s; restore it, or delete it to forget what was spent", why)
}

// write replaces the file in one step, so that a crash or a full disk leaves it
// whole. Nothing is written if nothing has changed.
func (f *file) write(path string) error {
	body, err := json.Marshal(f.ledgers)
	if err != nil {
		return err
	}
	body = append(body, '\n')
	if bytes.Equal(body, f.body) {
		return nil
	}
	tmp := path + ".tmp"
	_ = os.Remove(tmp) // left by a crash, perhaps of another user's process
	err = f.create(tmp, append(fmt.Appendf(nil, headerFormat, version, crc32.ChecksumIEEE(body)), body...))
	if err == nil {
		err = os.Rename(tmp, path)
	}
	if err != nil {
		_ = os.Remove(tmp)
		return err
	}
	return syncDir(filepath.Dir(path))
}

// create writes data to disk as a new file, with the permissions that f had.
func (f *file) create(path string, data []byte) error {
	dst, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return err
	}
	if f.info != nil {
		err = dst.Chmod(f.info.Mode().Perm())
	}
	if err == nil {
		_, err = dst.Write(data)
	}
	return errors.Join(err, dst.Sync(), dst.Close())
}

// syncDir makes a rename survive a power cut.
func syncDir(path string) error {
	if runtime.GOOS == "windows" { // which cannot sync a directory
		return nil
	}
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}
