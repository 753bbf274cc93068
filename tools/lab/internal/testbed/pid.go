package testbed

// Pid is that of the server's latest run.
func (s *server) Pid() int { return s.latest.Load().Pid() }
