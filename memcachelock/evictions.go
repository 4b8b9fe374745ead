package memcachelock

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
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
		if err := c.readBothReplies(); err != nil {
			return 0, err
		}
	}
	if c.reply.Len() > 0 {
		return c.reply.Read(buffer)
	}
	return c.Conn.Read(buffer)
}

func (c *evictionsConn) readBothReplies() error {
	replies := bufio.NewReader(c.Conn)
	last, err := replies.ReadString('\n')
	for ; err == nil && strings.HasPrefix(last, "VALUE "); last, err = replies.ReadString('\n') {
		var key string
		var flags, size int64
		if _, err := fmt.Sscanf(last, "VALUE %s %d %d", &key, &flags, &size); err != nil {
			return unexpected(last)
		}
		c.reply.WriteString(last)
		if _, err := io.CopyN(&c.reply, replies, size+int64(len("\r\n"))); err != nil {
			return err
		}
	}
	// After an error reply, the client closes the connection. A server that has no statistics answers with one line.
	for line := "STAT "; err == nil && last == "END\r\n" && strings.HasPrefix(line, "STAT "); {
		line, err = replies.ReadString('\n')
		if count, found := strings.CutPrefix(line, "STAT evictions "); found {
			fmt.Fprintf(&c.reply, "VALUE %s 0 %d 0\r\n%s", evictionsKey, len(count)-len("\r\n"), count)
		}
	}
	c.reply.WriteString(last)
	return err
}
