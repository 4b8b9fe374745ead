package testserver

import (
	"regexp"
	"strconv"
)

// How each server is asked for its counters, and which of them count requests.
var requestCounters = map[string]struct {
	request string
	pattern *regexp.Regexp
}{
	"redis":     {"INFO stats\r\nQUIT\r\n", regexp.MustCompile(`total_reads_processed:(\d+)`)},
	"etcd":      {"GET /metrics HTTP/1.0\r\n\r\n", regexp.MustCompile(`(?m)^grpc_server_msg_received_total\S* (\S+)`)},
	"zookeeper": {"srvr", regexp.MustCompile(`Received: (\d+)`)},
}

// Requests returns how many requests the server has counted: reads from a socket
// on Redis, gRPC messages on etcd, and packets on ZooKeeper. Postgres has no such counter.
func (s *Server) Requests() int {
	s.t.Helper()
	counter := requestCounters[s.description.product]
	return s.sum(counter.request, counter.pattern)
}

var etcdTransactions = regexp.MustCompile(`(?m)^grpc_server_msg_received_total\S*"(?:Txn|Range|Put|DeleteRange)"\S* (\S+)`)

// Transactions returns how many requests to read or write keys an etcd has counted.
func (s *Server) Transactions() int {
	s.t.Helper()
	return s.sum(requestCounters["etcd"].request, etcdTransactions)
}

func (s *Server) sum(request string, counters *regexp.Regexp) (total int) {
	s.t.Helper()
	for _, match := range counters.FindAllStringSubmatch(s.Ask(request), -1) {
		count, err := strconv.ParseFloat(match[1], 64)
		s.must(err)
		total += int(count)
	}
	return total
}
