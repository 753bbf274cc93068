package consumers

// indexed is records in the order in which they came, which can also be found by a key. Its zero value is empty.
type indexed[Key comparable, Record any] struct {
	all   []Record // oldest first
	byKey map[Key][]Record
}

func (x *indexed[Key, Record]) push(key Key, r Record) {
	if x.byKey == nil {
		x.byKey = make(map[Key][]Record)
	}
	x.all, x.byKey[key] = append(x.all, r), append(x.byKey[key], r)
}

// dropOldest takes the key of the first of all.
func (x *indexed[Key, Record]) dropOldest(key Key) {
	if x.all, x.byKey[key] = x.all[1:], x.byKey[key][1:]; len(x.byKey[key]) == 0 {
		delete(x.byKey, key)
	}
}
