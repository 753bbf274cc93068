// Types that every Perigee service shares. docs/format/rpc.md describes the framing and its limits.
namespace go wire

// Why a call, or one item in it, was refused. Package errcode says which are safe to retry.
enum Code {
    Internal = 1
    InvalidArgument = 2
    TooLarge = 3
    MalformedBatch = 4
    LimitReached = 5
    WrongCluster = 6
    Unsupported = 7

    NotLeader = 20
    NoMajority = 21
    Busy = 22
    DiskFull = 23
    Stopping = 24
    OutcomeUnknown = 25
    Damaged = 26

    NoNameServer = 40
    NoBroker = 41
    Unreachable = 42
    NoHome = 43
    NotHome = 44

    TopicNotFound = 60
    TopicExists = 61
    // The broker has not yet heard of the topic or layout that the caller routed by.
    TopicNotReady = 62
    // The caller routed by a layout that no longer holds.
    StaleLayout = 63

    SessionExpired = 80
    // The sequence is not the next one, nor a repeat of the last.
    OutOfSequence = 81
    // The producer has since raised its epoch.
    StaleProducerEpoch = 82

    GroupNotFound = 100
    // The group's stored settings or filter contradict the request.
    GroupConflict = 101
    LeaseLost = 102
    BadFilter = 103

    MessageNotFound = 120
    // The timer has fired or was cancelled, or the transaction went the other way.
    AlreadyDecided = 121
}

exception Failure {
    1: Code code
    2: string message
    // With NotLeader: the leader's advertised address, if known.
    3: string leader
}

struct Empty {}

// A hash slot of a topic: one queue on one broker group. A queue's id is permanent and unique in its topic.
struct Slot {
    1: string group
    2: i32 queue
}

struct Layout {
    1: i32 epoch
    2: list<Slot> slots
}

struct Topic {
    1: string name
    // The topic's generation: the catalog version that created it. No two topics of a cluster share one.
    2: i64 id
    3: Layout layout
    // The catalog version of the last change.
    4: i64 version
    // Unix milliseconds.
    5: i64 created
    // A tombstone, which has no layout. Found only in a CatalogDelta.
    6: bool deleted
}

// The changes that bring a copy of the cluster's topic catalog from version `base` to `version`.
struct CatalogDelta {
    // Random, never zero, chosen by the home group when the cluster is founded.
    1: i32 cluster_id
    // Zero: `topics` is the whole catalog.
    2: i64 base
    3: i64 version
    // The broker group that decides changes.
    4: string home
    // In order of version.
    5: list<Topic> topics
    // Tombstones of this version or older have been forgotten.
    6: i64 floor
}
