package traffic

import (
	"encoding/binary"
	"math/big"
)

// order follows the numbers of each queue's messages, which rise if the queue keeps the order of their sending.
//
// A body's first word says where in the noise it was cut, which gives its number modulo period. So each number is
// taken for the least that is above the one before. In a queue that is in order, that is never more than the true
// one. A step back counts as nearly a period forward, which carries the queue past the end of the job.
type order struct {
	job Job
	// A body that was cut at word w is number w*inverse+shift of the job, modulo period.
	inverse, shift uint64
	queues         []progress
}

// progress fills a cache line, since queues may be read on different cores.
type progress struct {
	// The least number that may come next is laps*period+next.
	laps, next int64
	_          [48]byte
}

func newOrder(job Job) *order {
	inverse := new(big.Int).ModInverse(big.NewInt(int64(words(job.Size))), big.NewInt(period))
	return &order{job: job, inverse: inverse.Uint64(), shift: uint64(period - job.First%period), queues: make([]progress, job.Topic.Queues)}
}

// add takes the next body of a queue. Calls for different queues may be concurrent.
func (o *order) add(queue int, body []byte) {
	if len(body) < wordSize {
		return // the tally fails
	}
	number := int64((uint64(placeOf(binary.LittleEndian.Uint32(body)))*o.inverse + o.shift) % period)
	q := &o.queues[queue]
	if number < q.next {
		q.laps++
	}
	q.next = number + 1
}

// disordered counts the queues that went back.
func (o *order) disordered() (count int) {
	for _, q := range o.queues {
		if q.laps*period+q.next > o.job.Messages {
			count++
		}
	}
	return count
}
