package faultnet

import (
	"bytes"
	"context"
	"net"
	"net/netip"
)

// ResolveTo makes every name that is not in the hosts file resolve to these IPv4
// addresses. It replaces the process's resolver, which every dial reads, so call
// it only from a test's init function.
func ResolveTo(ips ...string) {
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		client, server := net.Pipe()
		go func() {
			// On a stream, each message follows its length.
			query := make([]byte, 512)
			if _, err := server.Read(query); err == nil {
				reply := answer(query[2:], ips)
				_, _ = server.Write(append([]byte{0, byte(len(reply))}, reply...))
			}
		}()
		return client, nil
	}}
}

// answer builds the reply to a DNS query, as in RFC 1035, section 4.1.
func answer(query []byte, ips []string) []byte {
	const headerSize, typeA = 12, 1
	name, rest, _ := bytes.Cut(query[headerSize:], []byte{0})
	if rest[1] != typeA {
		ips = nil
	}
	reply := []byte{query[0], query[1], 0x81, 0x80, 0, 1, 0, byte(len(ips)), 0, 0, 0, 0}
	reply = append(reply, query[headerSize:headerSize+len(name)+5]...) // the question
	for _, ip := range ips {
		reply = append(reply, 0xc0, headerSize, 0, typeA, 0, 1, 0, 0, 0, 0, 0, 4)
		reply = append(reply, netip.MustParseAddr(ip).AsSlice()...)
	}
	return reply
}
