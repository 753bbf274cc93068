// Consumer groups' commands, as the log holds them, and their state, as checkpoints hold it.
// docs/format/groups.md lists which command carries which.
namespace go groupstate

include "broker.thrift"
include "groups.thrift"

// A place in a queue, and the end of the group's retry lane beside it, as the leader found them.
struct QueuePlace {
    1: i32 queue
    2: i64 offset
    3: i64 epoch
    4: i64 retries_offset
    5: i64 retries_epoch
}

struct FirstPlace {
    1: i64 topic_id
    2: groups.Place start
    3: list<QueuePlace> queues
}

struct Join {
    // Its filters have their tags in order.
    1: groups.JoinGroupRequest request
    2: i32 lease_ms
    // For the topics that the group did not read when the leader looked.
    3: list<FirstPlace> places
}

struct Leave {
    1: string group
    2: i64 instance
    // If the member was silent, the term in which the leader found it so. In another the command is void.
    3: i64 term
}

struct Grant {
    1: string group
    2: i64 instance
    3: list<groups.QueueRef> queues
}

struct Seek {
    1: string group
    2: i64 topic_id
    3: string reader
    4: list<QueuePlace> queues
    5: i64 generation
    6: list<string> hosts
}

struct DoneFlag {
    1: string group
    2: i64 topic_id
    3: string reader
    // The flag is void unless this is still the subscription's.
    4: i64 placed
    5: i32 epoch
}

struct Open {
    1: list<DoneFlag> flags
}

struct Skip {
    1: string group
    2: groups.QueueRef queue
    3: string reader
    4: bool retry
    5: groups.Span message
}

struct MemberTopic {
    1: i64 topic_id
    2: broker.Filter filter
}

struct Member {
    1: i64 instance
    2: string name
    3: i64 joined
    4: i32 lease_ms
    // The stamp of the last change that concerned this member alone.
    5: i64 revision
    6: list<MemberTopic> topics
}

struct Track {
    1: groups.Progress progress
    2: list<groups.Span> skipped
}

struct Queue {
    1: i32 queue
    // The member that holds the lease, or zero.
    2: i64 owner
    // Of the last lease, and of the last commit under it.
    3: i64 token
    4: i64 sequence
    5: bool overruled
    6: Track main
    7: Track retries
}

struct Subscription {
    1: i64 topic_id
    // In a broadcast group, the name of the members whose offsets these are.
    2: string reader
    3: broker.Filter filter
    4: i32 filter_version
    5: groups.Place start
    // In order. A queue that the topic gained later is missing until it is leased.
    6: list<Queue> queues
    // Set if the reader's name was made up. `abandoned` is when it fell silent.
    7: bool unnamed
    8: i64 abandoned
    // The stamp of the command that made the subscription, or of its last seek.
    9: i64 placed
    // The done flag: queues whose first epoch is at most `opened` are not withheld. `forced` is how much of
    // that an operator decreed. A seek resets both.
    10: i32 opened
    11: i32 forced
    // The highest generation of a seek, and the broker groups that the last one went to.
    12: i64 generation
    13: list<string> seek_hosts
}

struct Group {
    1: string name
    2: bool ordered
    3: bool broadcast
    4: bool paused
    5: groups.Allocation allocation
    6: i64 generation
    // The stamp of the last change that concerned every member.
    7: i64 revision
    // In order of name and instance.
    8: list<Member> members
    // In order of topic id and reader.
    9: list<Subscription> subscriptions
}

struct State {
    // In order of name.
    1: list<Group> groups
}
