package answer

import (
	"bytes"
	"cmp"
	"encoding/json"
	"encoding/xml"
	"net/http"
	"strconv"
	"strings"
)

// maxBody is several times the longest body that a known provider sends with a throttle.
const maxBody = 16 << 10

// A message is an answer's headers, and what was read of its body.
type message struct {
	header  http.Header
	json    map[string]any
	xmlCode string
}

// mayHoldCode reports whether a body is worth a look. A page, a file or a stream
// of events is not. JSON often comes with no type, or as plain text.
func mayHoldCode(resp *http.Response) bool {
	if resp.Body == nil || resp.Body == http.NoBody || resp.ContentLength > maxBody {
		return false
	}
	kind, _, _ := strings.Cut(resp.Header.Get("Content-Type"), ";")
	switch kind = strings.ToLower(strings.TrimSpace(kind)); kind {
	case "", "text/plain", "application/json", "text/json", "application/xml", "text/xml":
		return true
	}
	return strings.HasSuffix(kind, "+json") || strings.HasPrefix(kind, "application/x-amz-json")
}

// parse reads a body that is a whole JSON or XML document, and ignores any other.
func (m *message) parse(body []byte) {
	body = bytes.TrimSpace(body)
	if len(body) == 0 || len(body) > maxBody {
		return
	}
	switch body[0] {
	case '{':
		_ = json.Unmarshal(body, &m.json) // bad syntax leaves it nil
	case '[': // Google's streaming methods send their error as a list of one
		var list []map[string]any
		err := json.Unmarshal(body, &list)
		if err == nil && len(list) == 1 {
			m.json = list[0]
		}
	case '<':
		m.xmlCode = xmlCode(body)
	}
}

// xmlCode returns the code from any of the three forms of AWS's errors.
func xmlCode(body []byte) string {
	var doc struct {
		XMLName xml.Name
		S3      string `xml:"Code"`
		Query   string `xml:"Error>Code"`
		EC2     string `xml:"Errors>Error>Code"`
	}
	err := xml.Unmarshal(body, &doc)
	if err != nil {
		return ""
	}
	switch doc.XMLName.Local {
	case "Error":
		return doc.S3
	case "ErrorResponse":
		return doc.Query
	case "Response":
		return doc.EC2
	}
	return ""
}

// A field returns the values that a message has in one place.
type field func(*message) []string

// inJSON returns the field at a path of names, in which "[]" is each member of a list.
func inJSON(path string) field {
	steps := strings.Split(path, ".")
	return func(m *message) []string {
		if m.json == nil {
			return nil
		}
		return appendValues(nil, m.json, steps)
	}
}

// appendValues appends the strings and numbers at the end of a path, and "" for
// each place where it ends in anything else or leads nowhere.
func appendValues(to []string, v any, steps []string) []string {
	switch v := v.(type) {
	case map[string]any:
		if len(steps) > 0 {
			return appendValues(to, v[steps[0]], steps[1:])
		}
	case []any:
		if len(steps) > 0 && steps[0] == "[]" {
			for _, member := range v {
				to = appendValues(to, member, steps[1:])
			}
			return to
		}
	case string:
		if len(steps) == 0 {
			return append(to, v)
		}
	case float64:
		if len(steps) == 0 {
			return append(to, strconv.FormatFloat(v, 'f', -1, 64))
		}
	}
	return append(to, "")
}

// awsCode is the error's code, found and trimmed as AWS's SDKs do: the header wins,
// and a namespace before the code or a URL after it is dropped.
func awsCode(m *message) []string {
	typed, _ := m.json["__type"].(string)
	code := cmp.Or(m.header.Get("X-Amzn-Errortype"), typed, m.xmlCode)
	if code == "" {
		return nil
	}
	code, _, _ = strings.Cut(code, ":")
	return []string{code[strings.IndexByte(code, '#')+1:]}
}

// gitHubRemaining is what is left of a quota that GitHub names. Other providers
// send the same count with every error, and do not throttle with a 403.
func gitHubRemaining(m *message) []string {
	if m.header.Get("X-Ratelimit-Resource") == "" {
		return nil
	}
	return []string{m.header.Get("X-Ratelimit-Remaining")}
}

// gitHubTopic is the end of the address of the page that explains the error.
func gitHubTopic(m *message) []string {
	page, _ := m.json["documentation_url"].(string)
	return []string{page[strings.LastIndexAny(page, "/#")+1:]}
}
