package batch

// prefetch asks the processor to bring room into its cache, and does not wait.
//
//go:noescape
func prefetch(room []byte)
