package endpoint

import (
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/sluice/sluice/internal/digest"
)

func hash(method, path string) uint64 {
	endpoint, _, _ := Hash(digest.Of(method), path)
	return endpoint
}

func TestIDsAreBlanked(t *testing.T) {
	for id := range strings.FieldsSeq(`7 -100123 2027-01-02 1.2.3 42.json PROJ-12 u1 user42 C024BE91L deadbeef a94a8fe
		8e03978e-40d5-43e8-bc93-6894a57f9324 01ARZ3NDEKTSV4RRFFQ69G5FAV ch_1 ch_1a2B cus_NffrFeUfNVxHib dQwxWgXcQ
		sha256:9f86d081884c7d65 ann@example.com bot123456:ABC-DEF1234ghIkl-zyx57W2v1u123ew11 group%2Fproject Köln v1234567890`) {
		assert.Equal(t, hash("GET", "/things/1/parts"), hash("GET", "/things/"+id+"/parts"), id)
	}
}

func TestWordsAreKept(t *testing.T) {
	seen := map[uint64]string{hash("GET", "/api/1"): "an id"}
	for word := range strings.FieldsSeq(`v1 v2 V3 v2.0 v2beta v1beta1 v1p1alpha2 oauth2 s3 ec2 2fa @me me facade charges
		payment_intents rate-limit chat.postMessage oauth.v2.access getUserById listObjectsV2 DescribeDBInstances
		sendMessage index.html $batch .well-known enable_2fa documents:batchGet 1:cancel 1:pause 1/cancel`) {
		sum := hash("GET", "/api/"+word)
		assert.Empty(t, seen[sum], word)
		seen[sum] = word
	}
	assert.Equal(t, hash("POST", "/operations/1:cancel"), hash("POST", "/operations/2:cancel"))
	assert.NotEqual(t, hash("GET", "/a"), hash("POST", "/a"))
}

func TestNearlyAllRandomIDsAreBlanked(t *testing.T) {
	const base62 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
	random := rand.New(rand.NewPCG(1, 2))
	for _, shape := range []struct {
		prefix, alphabet string
		length           int
	}{{"", base62[:16], 8}, {"cus_", base62, 14}, {"", base62, 22}, {"", base62[:36], 24}} {
		missed := 0
		for range 10000 {
			id := []byte(shape.prefix)
			for range shape.length {
				id = append(id, shape.alphabet[random.IntN(len(shape.alphabet))])
			}
			if !isID(string(id)) {
				missed++
			}
		}
		assert.Less(t, missed, 100, "%+v", shape)
	}
}

func TestTheHashesThatStoresKeepDoNotChange(t *testing.T) {
	for path, want := range map[string][2]uint64{
		"/":                             {0x914d11e4038771b8, 0x4f329cadfaf7c73c},
		"/v1/charges/ch_1":              {0x8b1a7dced8b90e67, 0x466b46c4e1625543},
		"/api/v2/7/repos//alice/stats/": {0xda862b3f715ad86f, 0xfb21e378351b5bb3},
		"/operations/123:cancel":        {0xbc46e367d5505ef9, 0x1f3e952a0c2280b6},
		"/7:cancel/deadbeef":            {0x6c041960ee8d7d0e, 0x1},
	} {
		endpoint, family, _ := Hash(digest.Of("GET"), path)
		assert.Equal(t, want, [2]uint64{endpoint, family}, path)
	}
}

func TestAParentIsAllTheIDsButTheLast(t *testing.T) {
	parent := func(path string) uint64 {
		_, _, parent := Hash(digest.Of("GET"), path)
		return parent
	}
	assert.Zero(t, parent("/accounts"))
	assert.Zero(t, parent("/accounts/17/items"))
	assert.Equal(t, parent("/accounts/17/items/4"), parent("/accounts/17/items/5"))
	assert.NotEqual(t, parent("/accounts/17/items/4"), parent("/accounts/18/items/4"))
	assert.NotEqual(t, parent("/teams/1/accounts/17/items/4"), parent("/teams/1/accounts/18/items/4"))
	assert.NotEqual(t, parent("/teams/1/accounts/17/items/4"), parent("/teams/2/accounts/17/items/4"))
}
