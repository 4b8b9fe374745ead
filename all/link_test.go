package all_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

const module = "github.com/distlock/distlock"

func TestEachPackageLinksOnlyItsOwnClient(t *testing.T) {
	for pkg, own := range map[string]string{
		"": "", "/driver": "", "/conformance": "", "/memlock": "", "/filelock": "gofrs/flock",
		"/redislock": "redis/go-redis", "/etcdlock": "go.etcd.io", "/zklock": "go-zookeeper", "/pglock": "jackc/pgx",
		"/mysqllock": "go-sql-driver/mysql", "/memcachelock": "gomemcache",
		"/fence": "", "/fence/pgxfence": "jackc/pgx", "/fence/redisfence": "redis/go-redis",
	} {
		listed := locktest.Succeeds(exec.Command("go", "list", "-deps", "-f", "{{with .Module}}{{if not .Main}}{{.Path}}{{end}}{{end}}", module+pkg).Output())(t)
		if own == "" && len(listed) > 0 {
			t.Errorf("%s links more than the standard library:\n%s", module+pkg, listed)
		}
		for _, client := range []string{"gofrs/flock", "redis/go-redis", "go.etcd.io", "go-zookeeper", "jackc/pgx", "go-sql-driver/mysql", "gomemcache"} {
			if linked := strings.Contains(string(listed), client); linked != (client == own) {
				t.Errorf("%s links %s: %t", module+pkg, client, linked)
			}
		}
	}
}

// A user's go.sum also lists what the tests of the imported packages need, so a test helper can make it grow.
func TestProgramWithRedisAloneRequiresFewModules(t *testing.T) {
	dir, root := t.TempDir(), testserver.Root()
	for name, text := range map[string]string{
		"main.go": `package main; import _ "` + module + `/redislock"; func main() {}`,
		"go.sum":  read(t, filepath.Join(root, "go.sum")),
		"go.mod":  "module outside\ngo 1.26.0\nrequire " + module + " v0.0.0\nreplace " + module + ` => "` + root + "\"\n",
	} {
		locktest.Must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	run := func(arguments ...string) string {
		command := exec.Command("go", arguments...)
		command.Dir, command.Env = dir, append(os.Environ(), "GOPROXY=off", "GOWORK=off")
		output, err := command.CombinedOutput()
		if err != nil {
			t.Logf("%s: %v\n%s", command, err, output)
			testserver.Missing(t, "a module that the go command needs")
		}
		return string(output)
	}
	run("mod", "tidy")
	sums := read(t, filepath.Join(dir, "go.sum"))
	if lines := strings.Count(sums, "\n"); lines > 80 {
		t.Errorf("its go.sum has %d lines, want at most 80:\n%s", lines, sums)
	}
	if found := regexp.MustCompile(`\S*(docker|moby|container)\S*`).FindAllString(run("list", "-m", "-f", "{{.Path}}", "all"), -1); found != nil {
		t.Errorf("its module graph has %q", found)
	}
}
