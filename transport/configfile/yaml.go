package configfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"regexp"
	"sort"
	"strings"

	"go.yaml.in/yaml/v3"
)

const (
	maxFile = 1 << 20
	// maxExpanded bounds a file with its aliases written out, counting nodeSize
	// for each node. No file without aliases reaches it.
	maxExpanded = 4 << 20
	nodeSize    = 2
)

// parse returns the file's one document, which is safe to walk, aliases and all.
func parse(data []byte) (*yaml.Node, error) {
	docs, err := documents(data)
	switch {
	case err != nil:
		return nil, syntaxError(data, err)
	case len(docs) == 0:
		// An empty file is an error: it may be half written, and a reload would lift every limit.
		return nil, errors.New(`1: the file is empty; write "hosts: {}" to have only the defaults`)
	case len(docs) > 1:
		return nil, errorAt(docs[1], `this starts a second document; join the two, and remove the "---"`)
	}
	_, err = expandedSize(docs[0], map[*yaml.Node]int{})
	return docs[0], err
}

// documents returns the YAML documents that are not empty.
func documents(data []byte) (docs []*yaml.Node, err error) {
	for dec := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var doc yaml.Node
		if err := dec.Decode(&doc); errors.Is(err, io.EOF) {
			return docs, nil
		} else if err != nil {
			return nil, err
		}
		if root := doc.Content[0]; !isBlank(root) {
			docs = append(docs, root)
		}
	}
}

// expandedSize visits each node once. sizes holds the anchors that are complete.
func expandedSize(n *yaml.Node, sizes map[*yaml.Node]int) (int, error) {
	if n.Kind == yaml.AliasNode {
		size, complete := sizes[n.Alias]
		if !complete {
			return 0, errorAt(n, "the alias *%s is inside its own anchor", n.Value)
		}
		return size, nil
	}
	if n.Style&yaml.TaggedStyle != 0 && !strings.HasPrefix(n.Tag, "!!") {
		return 0, errorAt(n, "the tag %s has no meaning here; remove it", n.Tag)
	}
	size := nodeSize + len(n.Value)
	for _, child := range n.Content {
		more, err := expandedSize(child, sizes)
		if err != nil {
			return 0, err
		}
		size += more
		if size > maxExpanded {
			return 0, errorAt(child, "aliases make the file too large")
		}
	}
	if n.Anchor != "" {
		sizes[n] = size
	}
	return size, nil
}

var yamlPrefix = regexp.MustCompile(`^yaml: (line \d+: )?`)

// syntaxError finds the line of a parser's error. The parser reports no line, or that of
// the enclosing block, so this finds the shortest run of lines that gives the same error.
func syntaxError(data []byte, fault error) error {
	newline := []byte{'\n'}
	if bytes.HasPrefix(data, []byte{0xff, 0xfe}) {
		newline = []byte{'\n', 0} // UTF-16, as PowerShell writes it
	}
	lines := bytes.SplitAfter(data, newline)
	line := 1 + sort.Search(len(lines)-1, func(i int) bool {
		// The blank lines keep a bad character at the end from being reported as a truncated one.
		_, err := documents(append(bytes.Join(lines[:i+1], nil), bytes.Repeat(newline, 3)...))
		return err != nil && err.Error() == fault.Error()
	})
	cause := yamlPrefix.ReplaceAllString(fault.Error(), "")
	switch text := lines[line-1]; {
	case strings.Contains(cause, "UTF-8"):
		cause += "; save the file as UTF-8"
	case bytes.HasPrefix(bytes.TrimLeft(text, " "), []byte{'\t'}):
		cause += "; indent with spaces, not tabs"
	case bytes.HasPrefix(bytes.TrimSpace(text), []byte{'*'}):
		cause += `; put a wildcard in quotes, as in "*.example.com"`
	case bytes.ContainsRune(data, '\u00a0'):
		cause += "; replace the file's no-break spaces with plain ones"
	}
	return fmt.Errorf("%d: not valid YAML: %s", line, cause)
}

func isBlank(n *yaml.Node) bool {
	return n.Kind == yaml.ScalarNode && (n.ShortTag() == "!!null" || strings.TrimSpace(n.Value) == "")
}

func resolve(n *yaml.Node) *yaml.Node {
	if n.Kind == yaml.AliasNode {
		return n.Alias
	}
	return n
}

// items returns the members of a list, or n alone if it is not a list.
func items(n *yaml.Node) []*yaml.Node {
	if n.Kind == yaml.SequenceNode {
		return n.Content
	}
	return []*yaml.Node{n}
}

// An entry is a key of a mapping and its value, with aliases resolved.
type entry struct{ key, value *yaml.Node }

// entries returns a mapping's own entries, then the others that "<<" merges in.
func entries(of entry) ([]entry, error) {
	var all []entry
	err := collect(of, &all, map[string]bool{})
	return all, err
}

func collect(of entry, all *[]entry, taken map[string]bool) error {
	switch {
	case isBlank(of.value):
		return of.errorf("nothing is under it; indent its settings further, or write {}")
	case of.value.Kind != yaml.MappingNode:
		return of.errorf(`expected settings, each as "name: value"`)
	}
	var merged []entry
	lines := map[string]int{}
	for i := 0; i < len(of.value.Content); i += 2 {
		e := entry{resolve(of.value.Content[i]), resolve(of.value.Content[i+1])}
		if e.key.Kind != yaml.ScalarNode {
			return errorAt(e.key, "a key must be plain text")
		}
		if line, twice := lines[e.key.Value]; twice {
			return errorAt(e.key, "this key is on line %d already; keep one of them", line)
		}
		lines[e.key.Value] = e.key.Line
		if e.key.ShortTag() == "!!merge" {
			for _, item := range items(e.value) {
				merged = append(merged, entry{e.key, resolve(item)})
			}
		} else if !taken[e.key.Value] {
			taken[e.key.Value], *all = true, append(*all, e)
		}
	}
	for _, e := range merged {
		if err := collect(e, all, taken); err != nil {
			return err
		}
	}
	return nil
}

func (e entry) errorf(format string, args ...any) error {
	return errorAt(e.key, "%.80s: %w", e.key.Value, fmt.Errorf(format, args...))
}
