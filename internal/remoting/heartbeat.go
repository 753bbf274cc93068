package remoting

import "encoding/json"

const (
	// maxHeartbeat bounds a heartbeat's body, and so what decoding it allocates.
	maxHeartbeat = 1 << 20
	// MaxClientID is in bytes.
	MaxClientID = 255
	// MaxClientGroups bounds the producer groups of one client, and apart from them its consumer groups.
	MaxClientGroups = 1024
)

// Heartbeat is how a client says, every 30 s, which groups it is in.
type Heartbeat struct {
	ClientID  string         `json:"clientID"`
	Producers []ProducerData `json:"producerDataSet"`
	Consumers []ConsumerData `json:"consumerDataSet"`
}

type ProducerData struct {
	Group string `json:"groupName"`
}

type ConsumerData struct {
	Group         string         `json:"groupName"`
	ConsumeType   ConsumeType    `json:"consumeType"`
	MessageModel  MessageModel   `json:"messageModel"`
	From          From           `json:"consumeFromWhere"`
	Subscriptions []Subscription `json:"subscriptionDataSet"`
}

// Subscription leaves out the tags' hashes and the version, which each client writes in its own way.
type Subscription struct {
	Topic      string `json:"topic"`
	Expression string `json:"subString"`
	// Type is TAG, SQL92 or empty.
	Type string `json:"expressionType"`
}

// ParseHeartbeat reads a HeartbeatRequest, in its Handle.
func ParseHeartbeat(r *Request) (*Heartbeat, error) {
	body := r.Body
	if len(body) > maxHeartbeat {
		return nil, Malformed("a heartbeat of %d bytes is over the limit of %d", len(body), maxHeartbeat)
	}
	if err := r.GrowForJSON(); err != nil {
		return nil, err
	}
	h := new(Heartbeat)
	switch err := json.Unmarshal(body, h); {
	case err != nil:
		return nil, Malformed("malformed heartbeat: %v", err)
	case h.ClientID == "" || len(h.ClientID) > MaxClientID:
		return nil, Malformed("a client's id has from 1 to %d bytes, not %d", MaxClientID, len(h.ClientID))
	case max(len(h.Producers), len(h.Consumers)) > MaxClientGroups:
		return nil, Malformed("a client may be in %d groups of each kind at most", MaxClientGroups)
	}
	return h, nil
}

// Unregister is how the Java client leaves a group. The Go client only closes its connection.
type Unregister struct {
	// Either may be empty.
	ProducerGroup, ConsumerGroup string
}

// ParseUnregister reads an UnregisterClient.
func ParseUnregister(f *Frame) Unregister {
	return Unregister{f.Text("producerGroup"), f.Text("consumerGroup")}
}
