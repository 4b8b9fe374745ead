package lockurl_test

import (
	"fmt"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/distlock/distlock/internal/lockurl"
)

func TestParse(t *testing.T) {
	for raw, want := range map[string]string{
		" REDIS://h:1/2?TTL= 5s &ttl=5s\n":                     `redis "" ["h:1"] "/2" map[ttl:[5s]]`,
		"etcd://u:p%40@a, [::1]:2,,":                           `etcd "u:p%40" ["a" "[::1]:2"] "" map[]`,
		"redis://:p@ss@h":                                      `redis ":p%40ss" ["h"] "" map[]`,
		"file:/var/my%20locks":                                 `file "" [] "/var/my locks" map[]`,
		"redis+cluster://a?addr=b&addr=c":                      `redis+cluster "" ["a"] "" map[addr:[b c]]`,
		"postgres://h?password=%20x&prefix":                    `postgres "" ["h"] "" map[password:[ x] prefix:[]]`,
		"":                                                     "empty",
		"localhost:6379":                                       "scheme",
		`"redis://h"`:                                          "without quotes",
		"redis://h:99999":                                      "65535",
		"etcd://http://h:2379":                                 "scheme only once",
		"redis://h?ttl=1s&TTL=2s":                              "twice",
		"redis://:pass/word@h":                                 "percent-encode",
		"redis://h/0?client_name=web?prefix=billing":           "write ? before the first parameter and &",
		"redis://h?prefix=billing?ttl=10s":                     "out of place",
		"redis://h?prefix=billing?replicas=1":                  "out of place",
		"redis://h?prefix=billing,TTL=10s":                     "out of place",
		"redis://h?password=x?prefix=billing":                  "out of place",
		"zk://h/app&prefix=billing":                            "out of place",
		"redis://h,password=x,ssl=False":                       "out of place",
		"redis://h?password=a?b=c&prefix=a%3Fb%3Dc":            `map[password:[a?b=c] prefix:[a?b=c]]`,
		"postgresql://h?password=k3+Zr;#&application_name=a+b": `map[application_name:[a+b] password:[k3+Zr;#]]`,
		"postgres://h?prefix=a+b&ttl=2+minutes":                `map[prefix:[a b] ttl:[2 minutes]]`,
		"postgres://u:p#1@h:1/a,b?user=me@corp":                `"u:p%231" ["h:1"] "/a,b" map[user:[me@corp]]`,
		"postgres://?host=a,b&port=1,2":                        `map[host:[a,b] port:[1,2]]`,
		"mysql://h?password=k3+Zr":                             `map[password:[k3+Zr]]`,
		"redis://h?client_name=a+b":                            `map[client_name:[a b]]`,
		"redis://h?password=a;b":                               "percent-encode",
		"redis://:p@ss,w;d@h":                                  `":p%40ss,w;d" ["h"]`,
		"zk://[::1:2:3]:4,[fe80::1%25eth0]/a,b":                `["[::1:2:3]:4" "[fe80::1%eth0]"] "/a,b"`,
		"file://localhost/a,b/c":                               `"/a,b/c"`,
		"mem://size=1+2":                                       `["size=1+2"]`,
		"postgres://h?options=-c%20a=b&prefix=env=prod":        `map[options:[-c a=b] prefix:[env=prod]]`,
	} {
		target, err := lockurl.Parse(raw)
		got := fmt.Sprintf("%s %q %q %q %v", target.Scheme, target.User.String(), target.Hosts, target.Path, target.Params)
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, want) {
			t.Errorf("%q: got %s, want %s", raw, got, want)
		}
	}
}

func TestParseDuration(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"30s": 30 * time.Second, "30 S": 30 * time.Second, "1m 30s": 90 * time.Second, "2 Minutes": 2 * time.Minute, "1.5h": 90 * time.Minute,
		"30": 0, "": 0, "soon": 0, "1 000ms": 0, "inf": 0,
	} {
		if got, err := lockurl.ParseDuration(text); got != want || (err == nil) != (want != 0) {
			t.Errorf("%q: %v, %v", text, got, err)
		}
	}
}

// Encoded, any password arrives whole. As typed, it may be refused or misread,
// but no part of it lands where a message could quote it.
func FuzzPasswordStaysInItsPlace(f *testing.F) {
	for _, middle := range []string{"", "@", "/", "?", "#", "%", "%zz", ":", ",", " ", "?a=b&a=c&", "@h/", "@h?", ";", "[", "://"} {
		f.Add(middle)
	}
	f.Fuzz(func(t *testing.T, middle string) {
		password := "SECRET" + middle + "SECRET"
		target, err := lockurl.Parse("redis://" + url.UserPassword("user", password).String() + "@host:1/0")
		if got, _ := target.User.Password(); err != nil || got != password {
			t.Errorf("%q became %q: %v", password, got, err)
		}
		target, err = lockurl.Parse("redis://user:" + password + "@host:1/0")
		if shown := fmt.Sprint(err, target.Scheme, target.Hosts, target.Path, target.Params); strings.Contains(strings.ToUpper(shown), "SECRET") {
			t.Errorf("%q shows in %s", password, shown)
		}
	})
}

func FuzzParsedURLIsWellFormed(f *testing.F) {
	for _, raw := range []string{"redis://h", "A+b://u:p@[::1]:2,h/p?K=v", "file:/x", "x://%41:1", "x://:1?%"} {
		f.Add(raw)
	}
	f.Fuzz(func(t *testing.T, raw string) {
		target, err := lockurl.Parse(raw)
		if err != nil {
			return
		}
		if target.Scheme == "" || target.Scheme != strings.ToLower(target.Scheme) || target.Path != "" && target.Path[0] != '/' || target.Params == nil {
			t.Errorf("%q gave %+v", raw, target)
		}
		if addresses := lockurl.Addresses(target.Hosts, "1"); len(addresses) != max(len(target.Hosts), 1) {
			t.Errorf("%q gave %q", raw, addresses)
		}
	})
}
