package replication

import (
	"bytes"
	"encoding/hex"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/raft"

	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/storelib/engine"
)

func framed(records ...engine.Record) (frame []byte) {
	for _, r := range records {
		entry := append(make([]byte, entryHeaderSize), r.Data...)
		putEntryHeader(entry, r.Header)
		frame = append(frame, entry...)
	}
	return frame
}

var (
	sampleMembers = members{
		{Suffrage: raft.Voter, ID: "a", Address: foundingAddress("h:1")},
		{Suffrage: raft.Nonvoter, ID: "b", Address: "h:2"},
	}
	sampleCommand    = engine.Record{Header: engine.Header{Index: 8, Term: 3, Time: 258, Command: 7, Sync: true, Roll: true}, Data: []byte("hi")}
	sampleRaise      = engine.Record{Header: engine.Header{Term: 3, Time: 258, Command: commandRaise, Sync: true}, Data: []byte{2}}
	sampleMembership = engine.Record{Header: engine.Header{Term: 1, Kind: uint8(raft.LogConfiguration)}, Data: appendMembers(nil, sampleMembers)}
)

// These are the examples in docs/format/raft.md.
func TestGoldenBytes(t *testing.T) {
	for _, tc := range []struct {
		got  []byte
		want string
	}{
		{sealEntries(framed(sampleCommand)), "0300000000000000 0201000000000000 00 07 03 02000000 6869 e82805bf"},
		{appendMembers(nil, sampleMembers), "02 03 0161 03683a31 00 0162 03683a32"},
		{savedState{1, sampleMembers[:1], 5, []byte("m")}.encode(), "01 0500000000000000 01 03 0161 03683a31 6d"},
		{vote{1, 4, 3, "b"}.encode(1), "01 0100000000000000 0400000000000000 0300000000000000 62"},
		{savedState{2, sampleMembers[:1], 5, []byte("m")}.encode(), "02 0500000000000000 01 03 0161 03683a31 6d"},
		{vote{1, 4, 3, "b"}.encode(2), "02 0100000000000000 0400000000000000 0300000000000000 62"},
		{framed(sampleRaise), "0300000000000000 0201000000000000 00 f1 05 01000000 02"},
	} {
		if got := hex.EncodeToString(tc.got); got != strings.ReplaceAll(tc.want, " ", "") {
			t.Errorf("got %s, want %s", got, tc.want)
		}
	}
}

func TestMalformedEntriesAreRefused(t *testing.T) {
	good := framed(sampleCommand)
	changed := func(at int, to byte) []byte { b := slices.Clone(good); b[at] = to; return b }
	membership := func(m members) []byte {
		return sealEntries(framed(engine.Record{Header: sampleMembership.Header, Data: appendMembers(nil, m)}))
	}
	for name, frame := range map[string][]byte{
		"no checksum":     good,
		"only a checksum": {0, 0, 0, 0},
		"flipped bit":     append(changed(0, 2), sealEntries(slices.Clone(good))[len(good):]...),
		"short header":    sealEntries(slices.Clone(good[:10])),
		"long size":       sealEntries(changed(22, 0xff)),
		"unknown kind":    sealEntries(changed(16, 9)),
		"unknown flag":    sealEntries(changed(18, 8)),
		"flag of a raise": sealEntries(changed(18, flagRaise)),
		"unflagged raise": sealEntries(changed(17, commandRaise)),
		"too many":        sealEntries(bytes.Repeat(good, maxAppendEntries+1)),
		"bad membership":  sealEntries(changed(16, uint8(raft.LogConfiguration))),
		"no voter":        membership(sampleMembers[1:]),
		"repeated member": membership(slices.Repeat(sampleMembers, 2)),
	} {
		if _, err := splitEntries(frame, 0); !errors.Is(err, errMalformed) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestNewerFormatsAreNamed(t *testing.T) {
	newer := bytes.Repeat([]byte{byte(feature.Highest) + 1}, 40)
	_, _, voteErr := decodeVote(newer)
	_, stateErr := decodeState(newer)
	if !errors.Is(voteErr, engine.ErrNewerFormat) || !errors.Is(stateErr, engine.ErrNewerFormat) {
		t.Fatalf("got %v and %v", voteErr, stateErr)
	}
}

func FuzzEntries(f *testing.F) {
	f.Add(framed(sampleCommand, sampleRaise, sampleMembership, engine.Record{Header: engine.Header{Kind: uint8(raft.LogNoop)}}))
	f.Fuzz(func(t *testing.T, body []byte) {
		logs, err := splitEntries(sealEntries(slices.Clone(body)), 7)
		if err != nil {
			return
		}
		var again []byte
		for i, l := range logs {
			record := entryRecord(l.Index, l.Extensions)
			if l.Index != uint64(8+i) || l.Term != record.Term {
				t.Fatalf("entry %d is %+v", i, l)
			}
			if l.Type == raft.LogConfiguration && !bytes.Equal(appendMembers(nil, raft.DecodeConfiguration(l.Data).Servers), record.Data) {
				t.Fatalf("the membership %x changes on its way through the library", record.Data)
			}
			again = append(again, framed(record)...)
		}
		if !bytes.Equal(again, body) {
			t.Fatalf("%x came back as %x", body, again)
		}
	})
}

func FuzzSavedState(f *testing.F) {
	f.Add(savedState{1, sampleMembers, 5, []byte("m")}.encode())
	f.Add(vote{1, 4, 3, "b"}.encode(2))
	f.Fuzz(func(t *testing.T, b []byte) {
		if s, err := decodeState(b); err == nil && len(b) > 0 && !bytes.Equal(s.encode(), b) {
			t.Fatalf("the state %x came back as %x", b, s.encode())
		}
		if v, held, err := decodeVote(b); err == nil && !bytes.Equal(v.encode(held), b) {
			t.Fatalf("the vote %x came back as %x", b, v.encode(held))
		}
	})
}
