package all_test

import (
	"strings"
	"testing"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
)

func TestMistypedListOfHostsNamesItsCause(t *testing.T) {
	t.Parallel()
	for cause, lists := range map[string][]string{
		"has a scheme of its own": {
			"A:1,SCHEME://B:2", "LOGIN@A:1,SCHEME://LOGIN@B:2", "LOGIN@A:1/0;SCHEME://LOGIN@B:2/0", "A:1 SCHEME://LOGIN@B:2",
			"http://A:1,http://B:2", "LOGIN@https://A:1,https://B:2", "LOGIN@A:1?prefix=app,SCHEME://LOGIN@B:2?prefix=app",
		},
		"its own user and password": {"LOGIN@A:1,LOGIN@B:2", "LOGIN@A,LOGIN@B", "LOGIN@A:1;LOGIN@B:2", "A:1,LOGIN@B:2", "app@A,app@B"},
		"follows the path":          {"A:1/0,B:2/0", "LOGIN@A/app,B/app", "LOGIN@A:1/app,B:2", "LOGIN@A:1/0,LOGIN@B:2/0"},
		"follows a parameter":       {"LOGIN@A:1?prefix=app,B:2"},
		"not separated by commas":   {"LOGIN@A:1;B:2", "LOGIN@A;B", "A:1 B:2", "A|B", "A&B", "A%2CB", "A:1:B:2", "[::1]:1;[::1]:2"},
		"in brackets or quotes":     {"LOGIN@[A:1,B:2]", "LOGIN@(A,B)", "tcp(A:1,B:2)", `"A:1","B:2"`, "{A,B}"},
		"several ports":             {"LOGIN@A:1,2,3", "A:1-3"},
		"a parameter for each host": {"LOGIN@?host=A:1&host=B:2"},
		"addr has several hosts":    {"LOGIN@A:1?addr=B:2,B:3"},
		"out of place":              {"A:1,B:2,ssl=false", "A:1,B:2,password=" + locktest.Secret},
		"master_name":               {"LOGIN@A:1,B:2#primary"},
	} {
		for _, scheme := range []string{"redis+cluster", "redis+sentinel", "redis+quorum", "etcd", "zk", "postgres", "mysql", "memcached"} {
			for _, list := range lists {
				if cause == "master_name" && scheme != "redis+sentinel" {
					continue
				}
				url := strings.NewReplacer("SCHEME", scheme, "LOGIN", "app:"+locktest.Secret, "A", "127.0.0.1", "B", "127.0.0.2").Replace("SCHEME://" + list)
				locker, err := distlock.Open(t.Context(), url, distlock.WithLazyConnect())
				if err == nil {
					_ = locker.Close()
				}
				if err == nil || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), locktest.Secret) {
					t.Errorf("%s: got %v, want %q", url, err, cause)
				}
			}
		}
	}
}
