package storelib_test

import (
	"fmt"
	"log"
	"os"

	"github.com/perigeemq/perigee/storelib"
)

func Example() {
	dir, err := os.MkdirTemp("", "orders")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)
	if err := run(dir); err != nil {
		fmt.Println(err)
	}
	// Output:
	// 0 order-17 placed
	// 1 order-18 placed
	// 2 order-17 paid
	// order-17: placed
	// order-17: paid
}

func run(dir string) error {
	store, err := storelib.Open(dir, storelib.Options{})
	if err != nil {
		return err
	}
	defer store.Close()

	_, err = store.Append("orders", 0,
		storelib.Message{Key: []byte("order-17"), Body: []byte("placed")},
		storelib.Message{Key: []byte("order-18"), Body: []byte("placed")},
		storelib.Message{Key: []byte("order-17"), Body: []byte("paid")},
	)
	if err != nil {
		return err
	}

	messages, err := store.Read("orders", 0, 0, 100) // queue 0, from offset 0
	if err != nil {
		return err
	}
	for _, m := range messages {
		fmt.Printf("%d %s %s\n", m.Offset, m.Key, m.Body)
	}

	for m, err := range store.ByKey("orders", []byte("order-17")) {
		if err != nil {
			return err
		}
		fmt.Printf("%s: %s\n", m.Key, m.Body)
	}
	return nil
}
