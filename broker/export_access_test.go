package broker

// ClusterID is what clients learn from a NameServer, which this module has none of.
func ClusterID(b *Broker) int32 { return b.info().ClusterID }
