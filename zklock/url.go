package zklock

import (
	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/lockurl"
)

func init() {
	for _, scheme := range []string{"zk", "zookeeper", "zks"} {
		distlock.Register(scheme, open)
	}
}

func open(target driver.URL, config driver.Config) (*driver.Connector, error) {
	ensemble := Config{Servers: target.Hosts, Chroot: target.Path}
	ensemble.Username, ensemble.Password = lockurl.TakeCredentials(target)
	ensemble.Marker, _ = lockurl.Take(target.Params, "marker")
	acl, err := lockurl.TakeChoice(target.Params, "acl", "open", "creator")
	if err != nil {
		return nil, err
	}
	if err := lockurl.TakeCount(target.Params, "max_path_bytes", minPathBytes, &ensemble.MaxPathBytes); err != nil {
		return nil, err
	}
	ensemble.CreatorOnly = acl == "creator"
	if ensemble.TLS, err = lockurl.TakeTLS(target.Params, target.Scheme == "zks", "zks"); err != nil {
		return nil, err
	}
	known := append([]string{"username", "password", "acl", "marker", "max_path_bytes"}, lockurl.TLSParams...)
	if err := lockurl.RefuseRest(target.Params, known...); err != nil {
		return nil, err
	}
	return ensemble.open(config)
}
