// Command replica sends one request through the middleware, and prints the status and the body of the answer.
// Its arguments are the store's URL, the key, the request's media type and body, and the handler's response.
package main

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"

	"github.com/distlock/distlock"
	_ "github.com/distlock/distlock/filelock"
	"github.com/distlock/distlock/idempotency"
)

func main() {
	locker, err := distlock.Open(context.Background(), os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	defer locker.Close()
	request, response := httptest.NewRequest("POST", "/orders?b=2&a=1", strings.NewReader(os.Args[4])), httptest.NewRecorder()
	request.Header = http.Header{"Idempotency-Key": {os.Args[2]}, "Content-Type": {os.Args[3]}, "X-Api-Key": {"k1"}, "Cookie": {"sid=1"}}
	idempotency.Middleware(locker)(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, os.Args[5]) })).ServeHTTP(response, request)
	fmt.Print(response.Code, " ", response.Body)
}
