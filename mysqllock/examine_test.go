package mysqllock

import (
	"strings"
	"testing"
)

// The tests start none of these servers, so only the verdict on their settings is checked.
func TestVerdictOnOtherServers(t *testing.T) {
	const group = "group_replication_group_name=g group_replication_single_primary_mode="
	for settings, want := range map[string]string{
		"version=8.4.2":                  "",
		"version=5.7.44-log":             "MySQL 8",
		"version=11.4.2 wsrep_on=ON":     "Galera",
		"version=8.4.2 " + group + "ON":  "",
		"version=8.4.2 " + group + "OFF": "single-primary",
	} {
		server := variables{"read_only": "OFF"}
		for setting := range strings.FieldsSeq(settings) {
			name, value, _ := strings.Cut(setting, "=")
			server[name] = value
		}
		if err := server.refusal(); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", settings, err, want)
		}
	}
}
