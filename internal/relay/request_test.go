package relay

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/shoenig/test"
	"github.com/shoenig/test/must"
)

func TestWhichRequestsGetStocksTimeout(t *testing.T) {
	for _, c := range []struct {
		method, target    string
		fromNode, limited bool
	}{
		{"GET", "/v1/agent/self", false, true},
		{"PUT", "/v1/agent/service/register", false, true},
		{"PUT", "/v1/agent/check/update/a", false, true},
		{"GET", "/v1/acl/token/self?stale", false, true},
		{"POST", "/v1/acl/logout", false, true},
		{"GET", "/v1/catalog/datacenters", true, true},
		{"GET", "/v1/catalog/service/nomad?index=0&wait=2s", true, true},
		{"POST", "/v1/acl/login", true, false},
		{"GET", "/v1/kv/a?index=7", true, false},
		{"GET", "/v1/agent/service/a?hash=b", false, false},
		{"GET", "/v1/agent/monitor", true, false},
		{"GET", "/v1/kv/a", false, false},
		{"GET", "/v1/kv/a", true, false},
		{"GET", "/v1/health/service/a", true, false},
		{"GET", "/v1/agent/connect/ca/leaf/a", false, false},
		{"PUT", "/v1/snapshot", false, false},
	} {
		var limited bool
		limitWait(func(*http.Request) bool { return c.fromNode }, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			_, limited = r.Context().Deadline()
		})).ServeHTTP(nil, httptest.NewRequest(c.method, c.target, nil))
		test.Eq(t, c.limited, limited, test.Sprint(c))
	}
}

// The bodies add up to more than the shared memory, so this also shows that each gives its share back.
func TestBodiesOfEverySizeArriveWhole(t *testing.T) {
	server := httptest.NewServer(limitBodies(func(*http.Request) bool { return false }, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		fmt.Fprint(w, sha256.Sum256(body), err)
	})))
	defer server.Close()
	for _, size := range []int{0, 1, smallBody - 1, smallBody, smallBody + 1, largeBody - 1, largeBody, largeBody + 1, sharedBodies + 1} {
		body := make([]byte, size)
		_, _ = rand.NewChaCha8([32]byte{}).Read(body)
		// The second has no length, and is sent in chunks.
		for _, reader := range []io.Reader{bytes.NewReader(body), io.MultiReader(bytes.NewReader(body))} {
			response, err := server.Client().Post(server.URL, "", reader)
			must.NoError(t, err)
			answer, _ := io.ReadAll(response.Body)
			must.NoError(t, response.Body.Close())
			test.Eq(t, fmt.Sprint(sha256.Sum256(body), nil), string(answer), test.Sprint(size))
		}
	}
}
