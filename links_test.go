package sluice_test

import (
	"go/scanner"
	"go/token"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// readAll returns the text of every file in the checkout that has the extension, by its path.
func readAll(t *testing.T, extension string) map[string]string {
	files := map[string]string{}
	require.NoError(t, filepath.WalkDir(".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if entry.IsDir() && path != "." && strings.HasPrefix(entry.Name(), ".") {
			return filepath.SkipDir
		}
		if filepath.Ext(path) != extension {
			return nil
		}
		text, err := os.ReadFile(path)
		files[path] = strings.ReplaceAll(string(text), "\r", "")
		return err
	}))
	require.NotEmpty(t, files)
	return files
}

var codeBlock = regexp.MustCompile("(?s)```.*?```")

// anchors returns the names that GitHub gives to a page's headings.
func anchors(page string) []string {
	punctuation := regexp.MustCompile(`[^\pL\pN _-]`)
	var names []string
	for line := range strings.Lines(codeBlock.ReplaceAllString(page, "")) {
		if strings.HasPrefix(line, "#") {
			words := punctuation.ReplaceAllString(strings.TrimLeft(line, "# "), "")
			names = append(names, strings.ReplaceAll(strings.ToLower(words), " ", "-"))
		}
	}
	return names
}

func TestEveryLinkLeadsToAFileOrAHeading(t *testing.T) {
	pages, link := readAll(t, ".md"), regexp.MustCompile(`\]\(([^):]+)\)`)
	for name, page := range pages {
		for _, match := range link.FindAllStringSubmatch(codeBlock.ReplaceAllString(page, ""), -1) {
			file, anchor, _ := strings.Cut(match[1], "#")
			target := name
			if file != "" {
				target = filepath.Join(filepath.Dir(name), file)
			}
			_, err := os.Stat(target)
			assert.NoError(t, err, name)
			if anchor != "" {
				assert.Contains(t, anchors(pages[target]), anchor, "%s links to %s", name, match[1])
			}
		}
	}
}

// A name such as queue.ErrDown has to occur in that package's code, outside its comments and tests.
func TestEveryQualifiedNameIsInItsPackage(t *testing.T) {
	names := map[string]map[string]bool{}
	for path, text := range readAll(t, ".go") {
		top, _, _ := strings.Cut(filepath.ToSlash(path), "/")
		isPublic := top == "queue" || top == "throttle" || top == "transport"
		if !isPublic || strings.HasSuffix(path, "_test.go") {
			continue
		}
		pkg := filepath.Base(filepath.Dir(path))
		if names[pkg] == nil {
			names[pkg] = map[string]bool{}
		}
		var s scanner.Scanner
		s.Init(token.NewFileSet().AddFile(path, -1, len(text)), []byte(text), nil, 0)
		for _, kind, word := s.Scan(); kind != token.EOF; _, kind, word = s.Scan() {
			names[pkg][word] = true
		}
	}

	pages := readAll(t, ".md")
	overview, err := os.ReadFile("doc.go")
	require.NoError(t, err)
	pages["doc.go"] = string(overview)
	qualified := regexp.MustCompile(`\b([a-z]+)((?:\.[A-Z]\w*)+)`)
	for name, page := range pages {
		for _, match := range qualified.FindAllStringSubmatch(page, -1) {
			known, isOurs := names[match[1]]
			for word := range strings.SplitSeq(match[2][1:], ".") {
				assert.True(t, !isOurs || known[word], "%s names %s", name, match[0])
			}
		}
	}
}
