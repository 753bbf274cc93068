// This program knows only storelib. It appends a message in the directory given, opens the store again, and prints it.
package main

import (
	"errors"
	"fmt"
	"log"
	"os"

	"github.com/perigeemq/perigee/storelib"
)

func main() {
	if err := run(os.Args[1]); err != nil {
		log.Fatal(err)
	}
}

func run(dir string) error {
	options := storelib.Options{SegmentSize: 1 << 20}
	store, err := storelib.Open(dir, options)
	if err != nil {
		return err
	}
	_, err = store.Append("orders", 0, storelib.Message{Key: []byte("order-17"), Body: []byte("paid")})
	if err := errors.Join(err, store.Close()); err != nil {
		return err
	}
	if store, err = storelib.Open(dir, options); err != nil {
		return err
	}
	messages, err := store.Read("orders", 0, 0, 10)
	for _, m := range messages {
		fmt.Printf("%s %s\n", m.Key, m.Body)
	}
	return errors.Join(err, store.Close())
}
