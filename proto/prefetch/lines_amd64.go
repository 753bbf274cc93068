package prefetch

func lines(from Address, size int)
