package memcachelock

import (
	"bufio"
	"bytes"
	"fmt"
	"net"
	"strings"
)

// evictionsKey is never stored. An evictionsConn answers it with the server's count of evictions.
const evictionsKey = "distlock:%evictions"

// An evictionsConn sends "stats" after each read that asks for evictionsKey, and adds the count to that
// read's reply. The client has no call for statistics, and a request of its own would cost a round trip.
type evictionsConn struct {
	net.Conn
	asked bool
	reply bytes.Buffer
}

func (c *evictionsConn) Write(request []byte) (int, error) {
	if !bytes.HasPrefix(request, []byte("gets ")) || !bytes.HasSuffix(request, []byte(" "+evictionsKey+"\r\n")) {
		return c.Conn.Write(request)
	}
	c.asked = true
	n, err := c.Conn.Write(fmt.Appendf(nil, "%sstats\r\n", request))
	return min(n, len(request)), err
}

func (c *evictionsConn) Read(buffer []byte) (int, error) {
	if c.asked {
		c.asked = false
		replies := bufio.NewReader(c.Conn)
		items, err := readReply(replies)
		var statistics string
		if err == nil && strings.HasSuffix(items, end) { // after an error reply, the client closes the connection
			statistics, err = readReply(replies)
		}
		if err != nil {
			return 0, err
		}
		if _, rest, found := strings.Cut(statistics, "STAT evictions "); found {
			count, _, _ := strings.Cut(rest, "\r")
			fmt.Fprintf(&c.reply, "VALUE %s 0 %d 0\r\n%s\r\n", evictionsKey, len(count), count)
		}
		c.reply.WriteString(items)
	}
	if c.reply.Len() > 0 {
		return c.reply.Read(buffer)
	}
	return c.Conn.Read(buffer)
}
